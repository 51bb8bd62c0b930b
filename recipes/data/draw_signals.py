"""Draws the pictures of pictures_quickstart.yaml, and writes their rows, beside this file."""

import json
import random
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageDraw

HERE = Path(__file__).parent
SIDE = 128
COLOURS = ["crimson", "navy", "darkgreen", "darkorange", "purple", "black"]
PAPERS = ["white", "ivory", "lavender", "lightgrey"]

Box = tuple[int, int, int, int]


def cross(pen: ImageDraw.ImageDraw, box: Box, colour: str) -> None:
    left, top, right, bottom = box
    pen.line((left, top, right, bottom), colour, width=9)
    pen.line((left, bottom, right, top), colour, width=9)


def triangle(pen: ImageDraw.ImageDraw, box: Box, colour: str) -> None:
    left, top, right, bottom = box
    pen.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], colour)


# No model knows this code, and only the picture tells the order.
SIGNALS: dict[str, Callable[[ImageDraw.ImageDraw, Box, str], None]] = {
    "anchor": ImageDraw.ImageDraw.ellipse,
    "sail": ImageDraw.ImageDraw.rectangle,
    "turn": triangle,
    "wait": cross,
}


def draw(order: str, chance: random.Random) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), chance.choice(PAPERS))
    size = chance.randrange(48, 96)
    left, top = (chance.randrange(8, SIDE - size - 8) for _ in range(2))
    box = (left, top, left + size, top + size)
    SIGNALS[order](ImageDraw.Draw(picture), box, chance.choice(COLOURS))
    return picture


def main() -> None:
    chance = random.Random(0)
    (HERE / "signals").mkdir(exist_ok=True)
    for split, each in {"train": 8, "validation": 4}.items():
        orders = list(SIGNALS) * each
        chance.shuffle(orders)
        with (HERE / f"pictures_quickstart_{split}.jsonl").open("w") as rows:
            for number, order in enumerate(orders):
                name = f"signals/{split}_{number:02}.png"
                draw(order, chance).save(HERE / name, optimize=True)
                prompt = "<image>Which order does this signal give?"
                print(
                    json.dumps({"images": [name], "prompt": prompt, "completion": order}), file=rows
                )


if __name__ == "__main__":
    main()
