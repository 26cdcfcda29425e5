from pathlib import Path

import rgcore

SPEC = Path(__file__).parent.parent / "spec.toml"


def test_a_run_gets_the_card_that_its_spec_asks_for(tmp_path):
    run = rgcore.run(SPEC, tmp_path, {"train.steps": 20, "card.digits": 3})
    card = (tmp_path / "card.md").read_text()
    alpha = run.fits.query("matrix == 'fc1.weight' and step == 20").alpha.item()
    assert card.startswith("# AdamW on MNIST\n")
    assert f"- fc1.weight, weight-esd: alpha is {alpha:.3f} at step 20." in card
