"""Pages that are one file: a template, with its style and script and those that all pages share."""

import base64
import hashlib
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL import Image

SHARED = Path(__file__).with_name("shared")


def render_page(template: Path, allowed: str = "", **values: Any) -> str:
    """NAME.html with NAME.css and NAME.js beside it. No other script can run, whatever text the values hold.

    `allowed` is what it may load beside embedded pictures, as a content security policy.
    """
    import jinja2

    def joined(suffix: str) -> str:
        return "".join(path.with_suffix(suffix).read_text("utf-8") for path in (SHARED, template))

    script = joined(".js")
    signature = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{signature}'; {allowed}"
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader([template.parent, SHARED.parent]), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return templates.get_template(template.name).render(policy=policy, style=joined(".css"), script=script, **values)


def picture_url(image: Image.Image, quality: int = 75) -> str:
    image.save(file := io.BytesIO(), "WEBP", quality=quality, method=2)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
