"""Chooses how each source is compiled."""

from functools import partial

from harness.build.objects import Compiler, Object
from harness.build.recipe import Recipe

METHODS = ("plain", "pch", "split", "trimmed", "stock")


def stock(recipe: Recipe, compiler: Compiler) -> list[Object]:
    """Every source unchanged, with torch's own command."""
    return compiler.runner.together(*(partial(compiler.compile, unit, "stock") for unit in recipe.units))


fastest = stock
