import re

import pytest

from examples import quickstart


@pytest.mark.slow
def test_it_reaches_97_percent_and_compiles_its_step_once(capsys):
    quickstart.step.clear_cache()
    quickstart.main()
    output = capsys.readouterr().out
    assert "Total Parameters" in output
    assert float(re.fullmatch(r"Held-out accuracy: (.*)%", output.splitlines()[-1])[1]) >= 97
    assert quickstart.step._cache_size() == 1
