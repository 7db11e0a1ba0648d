"""A kind of feature of your own: VideoMAE's mean token, for a window of frames around each second.

reelqa extract --plugin examples/videomae.py --dataset pets --features videomae --set videomae.stride=4

The published checkpoints name their biases in a way that transformers 5.27 reads, and 5.17 does not.
"""

import json
from dataclasses import dataclass

from reelqa.extract import KINDS, Crop, Kind, KindOptions, Windows, positive


@dataclass(frozen=True, kw_only=True)
class VideoMaeOptions(KindOptions):
    model: str = "MCG-NJU/videomae-base-finetuned-kinetics"
    rate: float = positive(8.0)  # frames a second
    stride: int = positive(8)  # frames from one row to the next


@KINDS.register("videomae")
class VideoMae(Kind):
    defaults = VideoMaeOptions()
    revision = 1  # raise it with any edit here that changes the features

    @classmethod
    def describe(cls, model):
        config = json.loads(model.weights.with_name("config.json").read_text())
        image = json.loads(model.weights.with_name("preprocessor_config.json").read_text())
        return {"dim": config["hidden_size"], "config": config, "mean": image["image_mean"], "std": image["image_std"]}

    def sampler(self):
        config, rate, stride = (self.settings[name] for name in ("config", "rate", "stride"))
        crop = Crop(size=config["image_size"], interpolation="bilinear")
        return Windows(rate=rate, window=config["num_frames"], stride=stride, crop=crop)

    def load(self, weights, device):
        import torch  # only here, so that `extract` stays instant when all is cached
        from transformers import VideoMAEConfig, VideoMAEModel

        config = VideoMAEConfig(**self.settings["config"])
        model, report = VideoMAEModel.from_pretrained(
            weights.parent, config=config, dtype=torch.float32, weights_only=True, output_loading_info=True
        )
        if report["missing_keys"]:  # transformers would go on with random ones
            raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
        model.to(device).eval()
        mean, std = (torch.tensor(self.settings[name], device=device) for name in ("mean", "std"))

        def encode(pixels):
            """uint8 [windows, frames, size, size, 3] to [windows, dim]."""
            videos = ((pixels / 255 - mean) / std).permute(0, 1, 4, 2, 3)
            return model(pixel_values=videos).last_hidden_state.mean(1)

        return encode
