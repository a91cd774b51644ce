"""Draws the bundled images into a folder: python scripts/draw_images.py FOLDER.

The files in pytest_trtllm/tasks/data/images were written by this, and are kept because references
hold their hashes: another release of Pillow or zlib may encode the same picture differently.

Most are wide or tall, since models that cut an image into tiles take far longer over a square.
"""

import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

# Shapes are drawn this many times as large and then reduced, which smooths their edges.
SCALE = 4
EXIF_ORIENTATION = 0x0112


class Canvas:
    """A picture on which places are given as fractions of its width and height."""

    def __init__(self, width, height, top="white", bottom=None):
        self.size = width * SCALE, height * SCALE
        fade = Image.linear_gradient("L").resize(self.size)
        colours = (Image.new("RGB", self.size, colour) for colour in (bottom or top, top))
        self.image = Image.composite(*colours, fade)
        self.pen = ImageDraw.Draw(self.image)

    def at(self, *fractions):
        """Return alternating fractions of the width and the height as pixels."""
        return [fraction * self.size[index % 2] for index, fraction in enumerate(fractions)]

    def box(self, colour, *corners):
        """Draw a rectangle from its top left corner to its bottom right one."""
        self.pen.rectangle(self.at(*corners), colour)

    def polygon(self, colour, *corners):
        """Draw a polygon through these corners."""
        self.pen.polygon(self.at(*corners), colour)

    def disc(self, colour, x, y, radius):
        """Draw a disc, whose radius is a fraction of the picture's shorter side."""
        (x, y), radius = self.at(x, y), radius * min(self.size)
        self.pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)

    def text(self, colour, x, y, height, words):
        """Write centred words, whose height is a fraction of the picture's shorter side."""
        font = ImageFont.load_default(height * min(self.size))
        self.pen.text(self.at(x, y), words, colour, font, anchor="mm")

    def finished(self):
        """Return the picture at its real size."""
        return self.image.reduce(SCALE)


def harbour():
    """Return a red sailing boat on the sea, under the sun."""
    canvas = Canvas(320, 240, "deepskyblue", "white")
    canvas.disc("gold", 0.82, 0.2, 0.12)
    canvas.box("navy", 0, 0.68, 1, 1)
    canvas.polygon("firebrick", 0.2, 0.64, 0.62, 0.64, 0.54, 0.78, 0.27, 0.78)
    canvas.polygon("ivory", 0.42, 0.16, 0.42, 0.6, 0.22, 0.6)
    canvas.polygon("orange", 0.44, 0.24, 0.44, 0.6, 0.6, 0.6)
    return canvas.finished()


def sign(words, colour, background):
    """Return a wide sign with these words between two discs."""
    canvas = Canvas(448, 112, background)
    canvas.text(colour, 0.5, 0.5, 0.45, words)
    for x in (0.07, 0.93):
        canvas.disc(colour, x, 0.5, 0.16)
    return canvas.finished()


def traffic_light():
    """Return a tall traffic light."""
    canvas = Canvas(101, 417, "lightblue", "beige")
    canvas.box("dimgray", 0.44, 0.7, 0.56, 1)
    canvas.box("#202020", 0.12, 0.04, 0.88, 0.72)
    for y, colour in ((0.16, "red"), (0.38, "orange"), (0.6, "limegreen")):
        canvas.disc(colour, 0.5, y, 0.29)
    return canvas.finished()


def street():
    """Return a long row of houses with a tree, under a caption."""
    canvas = Canvas(1283, 301, "skyblue", "white")
    canvas.box("forestgreen", 0, 0.85, 1, 1)
    for x, colour in ((0.04, "tomato"), (0.26, "khaki"), (0.48, "steelblue")):
        canvas.box(colour, x, 0.5, x + 0.16, 0.88)
        canvas.polygon("saddlebrown", x - 0.015, 0.5, x + 0.08, 0.24, x + 0.175, 0.5)
        canvas.box("white", x + 0.02, 0.58, x + 0.06, 0.72)
        canvas.box("black", x + 0.1, 0.64, x + 0.135, 0.88)
    canvas.box("saddlebrown", 0.83, 0.55, 0.85, 0.9)
    canvas.disc("darkgreen", 0.84, 0.42, 0.24)
    canvas.text("black", 0.36, 0.11, 0.16, "Mill Lane")
    return canvas.finished()


def chart():
    """Return a bar chart of five days in grey."""
    canvas = Canvas(600, 150)
    days = {"Mon": 0.3, "Tue": 0.55, "Wed": 0.7, "Thu": 0.2, "Fri": 0.45}
    for number, (day, height) in enumerate(days.items()):
        x = 0.1 + 0.2 * number
        canvas.box("gray", x - 0.06, 0.78 - height, x + 0.06, 0.78)
        canvas.text("black", x, 0.89, 0.16, day)
    return canvas.finished().convert("L")


def shapes():
    """Return a circle, a square and a triangle with a palette of colours."""
    canvas = Canvas(384, 96, "lemonchiffon")
    canvas.disc("crimson", 0.17, 0.5, 0.38)
    canvas.box("royalblue", 0.41, 0.14, 0.59, 0.86)
    canvas.polygon("seagreen", 0.72, 0.86, 0.83, 0.12, 0.94, 0.86)
    return canvas.finished().quantize(32)


def logo():
    """Return a dark logo on a transparent background.

    Engines either put white behind such pixels or drop the alpha channel, and neither is a fault.
    So the hidden pixels are white and none is half transparent, which makes both the same.
    """
    canvas = Canvas(400, 100)
    canvas.disc("purple", 0.12, 0.5, 0.36)
    canvas.text("black", 0.6, 0.5, 0.5, "Tide & Co")
    image = canvas.finished()
    image.putalpha(image.convert("L").point(lambda level: 0 if level == 255 else 255))
    return image


def face():
    """Return a smiling face that is smaller than any model's input."""
    canvas = Canvas(48, 48, "teal")
    canvas.disc("yellow", 0.5, 0.5, 0.44)
    canvas.disc("black", 0.5, 0.56, 0.26)
    canvas.box("yellow", 0.2, 0.28, 0.8, 0.6)
    for x in (0.36, 0.64):
        canvas.disc("black", x, 0.38, 0.06)
    return canvas.finished()


def save_as_photo(image, path, orientation=1):
    """Save a JPEG whose pixels are stored so that this EXIF orientation turns them upright."""
    turn = {1: 0, 3: 180, 6: 90}[orientation]
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = orientation
    # Decoders differ in how they restore subsampled colours, which is no fault of an engine.
    image.rotate(turn, expand=True).save(path, quality=85, subsampling=0, exif=exif)


def main(folder):
    """Write every image into the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    save_as_photo(harbour(), folder / "harbour.jpg")
    save_as_photo(street(), folder / "street-upside-down.jpg", orientation=3)
    save_as_photo(traffic_light(), folder / "light-on-its-side.jpg", orientation=6)
    lossless = {
        "sign-open.png": sign("OPEN AT 9", "white", "darkgreen"),
        "sign-closed.png": sign("NO ENTRY", "yellow", "darkred"),
        "chart-grey.png": chart(),
        "shapes-palette.png": shapes(),
        "logo-alpha.png": logo(),
        "face-small.png": face(),
    }
    for name, image in lossless.items():
        image.save(folder / name, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
