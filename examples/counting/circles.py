"""Drawn pictures of one to four circles. The question is always the same, so only the picture tells the answer."""

import random
import re

from PIL import Image, ImageDraw

QUESTION = "Count the dots.\nGive a very brief answer."
COLOURS = ("red", "blue", "green", "orange", "purple", "black")


def picture(count):
    image = Image.new("RGB", (144, 144), "white")
    for cell in random.sample(range(9), count):
        centre = [48 * index + random.randint(19, 29) for index in divmod(cell, 3)]
        ImageDraw.Draw(image).circle(centre, random.randint(11, 17), fill=random.choice(COLOURS))
    return image


def rows(count, shuffled=False):
    """With `shuffled` the pictures are dealt out at random, so a model can only guess."""
    answers = [1 + index % 4 for index in range(count)]
    pictures = list(map(picture, answers))
    if shuffled:
        random.shuffle(pictures)
    for answer, image in zip(answers, pictures, strict=True):
        yield {"prompt": QUESTION, "image": image, "answer": answer}


def correct(completion, answer):
    return float(re.findall(r"\d+", completion) == [str(answer)])
