"""Makes the pictures of shapes in the manual: python docs/make_pictures.py"""

from pathlib import Path

import sympy as sp
from PIL import Image

from pinnion import train

x, y, z = sp.symbols("x y z")
u = sp.Function("u")


def laplace(shape, field, values):
    conditions = {name: train.On(name, sp.Eq(field, value)) for name, value in values.items()}
    return train.Problem([sum(field.diff(axis, 2) for axis in field.args)], conditions, {field.args: shape})


def save(drawn, name):
    """A palette makes the file a third of the size."""
    drawn.plot(path := Path(__file__).with_name(name))
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3).save(path, optimize=True)


if __name__ == "__main__":
    plate = train.Box((-1, -1), (1, 1), name="edge") - train.Ball((0, 0), 0.3, name="hole")
    r2 = x**2 + y**2
    exact = sp.log(r2 / 0.09) / 2 + x * (1 - 0.09 / r2)
    problem = laplace(plate, u(x, y), {"edge": exact, "hole": 0})
    save(problem, "plate-problem.png")
    save(train.solve(problem, steps=150, threads=1), "plate-solution.png")

    block = train.Box((0, 0, 0), (2, 1, 1), name="faces") - train.Ball((0.9, 0.5, 0.5), 0.3, name="cavity")
    source = 0.3 / sp.sqrt((x - 0.9) ** 2 + (y - 0.5) ** 2 + (z - 0.5) ** 2)
    save(train.solve(laplace(block, u(x, y, z), {"faces": source, "cavity": 1}), steps=150, threads=1), "slices.png")
