import jax
import pytest

from examples import recipes


@pytest.mark.slow
@pytest.mark.parametrize("recipe", recipes.RECIPES, ids=lambda recipe: recipe.__name__)
def test_the_recipe_passes_its_own_checks(recipe):
    with jax.numpy_rank_promotion("allow"):  # as it is for readers
        recipe()
