from pathlib import Path

import rgcore
import rgcore.testing

SPEC = Path(__file__).parent.parent / "spec.toml"


def test_keeps_the_contract():
    rgcore.testing.check("intervention", {"use": "alpha-brake", "threshold": 6})


def test_a_full_brake_stops_the_matrix_from_the_first_step(tmp_path):
    brake = {"use": "alpha-brake", "matrices": ["fc1.weight"], "threshold": 1e3, "factor": 0}
    run = rgcore.run(SPEC, tmp_path, {"train.steps": 20, "interventions": [brake]})
    assert list(run.table("brake").step) == list(range(1, 21))
    assert run.matrix("fc1.weight", 0).equal(run.matrix("fc1.weight", 20))
    assert not run.matrix("fc2.weight", 10).equal(run.matrix("fc2.weight", 20))
