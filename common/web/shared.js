const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

/** Children that are strings become text, and never markup. Those that are false or null are left out. */
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child !== false && child != null));
  return node;
}

function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function shape(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** As the command line writes it, where a half goes to the even number. */
function percent(fraction) {
  return `${(100 * fraction).toLocaleString("en", { maximumFractionDigits: 0, roundingMode: "halfEven" })}%`;
}

function clock(seconds) {
  const hundredths = Math.round(100 * seconds);
  return `${Math.floor(hundredths / 6000)}:${((hundredths % 6000) / 100).toFixed(2).padStart(5, "0")}`;
}

/** Each of `series` is a list of [x, y], with whole x. `ringed` is an x to mark in the first. */
function lineChart({ series, xLabel, description, format, ringed, fromZero }) {
  const [width, height, left, right, top, bottom] = [320, 170, 52, 10, 12, 38];
  const range = (axis) => {
    const values = series.flat().map((point) => point[axis]);
    return [Math.min(...values), Math.max(...values)];
  };
  const share = (value, [low, high]) => (high > low ? (value - low) / (high - low) : 0.5);
  const [xs, ys] = [range(0), fromZero ? [0, range(1)[1]] : range(1)];
  const x = (value) => left + share(value, xs) * (width - left - right);
  const y = (value) => height - bottom - share(value, ys) * (height - top - bottom);
  const ticks = (values) => [...new Set(values)];
  const middle = ([low, high]) => (low + high) / 2;

  const chart = shape("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": description });
  for (const value of ticks([ys[0], middle(ys), ys[1]])) {
    chart.append(
      shape("line", { x1: left, x2: width - right, y1: y(value), y2: y(value) }),
      shape("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    );
  }
  for (const value of ticks([xs[0], Math.round(middle(xs)), xs[1]])) {
    chart.append(shape("text", { x: x(value), y: height - bottom + 18, "text-anchor": "middle" }, `${value}`));
  }
  chart.append(shape("text", { x: (left + width - right) / 2, y: height - 4, "text-anchor": "middle" }, xLabel));
  const lines = series.map((points, number) => {
    const radius = (at) => (number === 0 && at === ringed ? 6 : points.length > 20 ? 0 : 2.5);
    return shape(
      "g",
      { style: `color: var(--series-${number})` },
      shape("polyline", { points: points.map(([at, value]) => `${x(at)},${y(value)}`).join(" ") }),
      ...points.map(([at, value]) => shape("circle", { cx: x(at), cy: y(value), r: radius(at) })),
    );
  });
  chart.append(...lines.reverse()); // the first lies on top
  return chart;
}

