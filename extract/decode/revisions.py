"""Which videos an earlier revision of the decoder read differently, so that a cache redoes those and no others."""

import os
import re
from pathlib import Path

import numpy as np

from reelqa.common.errors import ReelError

from .frame_names import frame_names
from .integrity import check_file


def decodes_differently(path: str) -> bool:
    """Whether a video file or frame folder gave other frames, times or pixels in revision 1.

    False for what is no video. Raises OSError where the system will not give it, which may pass.
    It reads headers, and packets only where a file has several video streams or a clock that may jump.
    """
    import av

    try:
        check_file(path)
        return _folder_differs(Path(path)) if os.path.isdir(path) else _file_differs(Path(path))
    except ReelError, ValueError, IndexError, av.FFmpegError:  # IndexError: a stream appears on the way
        return False


def _folder_differs(folder: Path) -> bool:
    def by_whole_numbers(name: str) -> tuple[str, str]:
        return re.sub("[0-9]+", lambda number: number[0].zfill(24), name), name

    names = frame_names(folder)
    return names != sorted(names, key=by_whole_numbers)


def _file_differs(path: Path) -> bool:
    from .clock import PacketTable, can_jump, steady_stamps
    from .colour import HDR, SWSCALE_MATRICES, has_alpha
    from .container import alpha_decoder, choose_stream, open_container, video_streams

    with open_container(path) as container:
        stream = choose_stream(container, path)
        codec = stream.codec_context
        if codec is None:
            return False
        if stream is not video_streams(container)[0] or codec.colorspace not in SWSCALE_MATRICES:
            return True
        if alpha_decoder(stream) or (codec.color_trc in HDR and codec.format and has_alpha(codec.format)):
            return True
        if not can_jump(container):
            return False
        packets = PacketTable.of(packet for packet in container.demux(stream) if packet.size)
        return not np.array_equal(steady_stamps(packets, stream, path), packets.stamps)
