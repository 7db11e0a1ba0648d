"""From a video file or frame folder to the pixels that a backbone gets."""
