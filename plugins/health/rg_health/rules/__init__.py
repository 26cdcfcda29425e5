"""The rules that come with rg.

Their thresholds were fixed on one half of the jobs in benchmarks/health_jobs.py. Run
`python benchmarks/run.py alerts` after changing one.
"""

from typing import Any

# By name: a config class, or the rule's own class as ".rules.module:Class".
RULES: dict[str, Any] = {
    "non-finite": ".rules.non_finite:NonFinite",
    "not-training": ".rules.gradients:NotTraining",
    "dead-units": ".rules.gradients:DeadUnits",
    "outgrown": ".rules.weights:Outgrown",
    "rank-collapse": ".rules.weights:RankCollapse",
    "attention-logits": ".rules.attention:GrowingLogits",
    "attention-collapse": ".rules.attention:AttentionCollapse",
    "loss-spike": ".rules.curves:LossSpike",
    "gradient-spike": ".rules.curves:GradientSpike",
    "validation-rising": ".rules.curves:RisingValidation",
}
