"""Three processes: a camera makes frames, a model finds a bright spot, a controller follows it.

Start them in any order, on a GPU if there is one:

    python pipeline.py controller & python pipeline.py model & python pipeline.py camera
"""

import sys

import torch
from torch.utils.dlpack import from_dlpack

import vramp

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FRAME = (1, 480, 640)


def camera() -> None:
    with vramp.ChannelWriter.create("frames", FRAME, torch.float32, DEVICE) as frames:
        frames.await_readers(1)
        for column in range(0, 640, 16):
            with frames.borrow() as draft:  # Published when its kernels have finished.
                frame = from_dlpack(draft).uniform_(0, 0.1)
                frame[0, 240:256, column : column + 16] = 1


def model() -> None:
    # A controller that falls behind wants the newest position, not a backlog.
    with vramp.ChannelWriter.create("spots", 2, torch.int64, DEVICE, mode="latest") as spots:
        spots.await_readers(1)
        for frame in vramp.ChannelReader.open("frames", FRAME, torch.float32, wait=None):
            cell = torch.nn.functional.avg_pool2d(from_dlpack(frame), 16).argmax()
            with spots.borrow() as draft:
                torch.stack([cell // 40 * 16, cell % 40 * 16], out=from_dlpack(draft))


def controller() -> None:
    position, frames = [], 0
    for spot in vramp.ChannelReader.open("spots", wait=None):
        position = from_dlpack(spot).tolist()
        frames += 1 + spot.info.missed
    print(f"after {frames} frames the spot is at {position}")


if __name__ == "__main__":
    {"camera": camera, "model": model, "controller": controller}[sys.argv[1]]()
