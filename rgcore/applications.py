"""Names that users write as `rgcore.NAME`, though an application defines them.

Each is imported when it is first used, and the host itself uses none. applications.pyi gives
editors and mypy their types.
"""

HOMES = {
    "Alert": "rg_health.contract",
    "Checkpoint": "rg_inspect.reader",
    "Executor": "rg_studies.executor",
    "Inventory": "rg_inspect.layout",
    "JobHealth": "rg_health.contract",
    "JobIds": "rg_studies.executor",
    "LayerHealth": "rg_health.contract",
    "Layout": "rg_inspect.layout",
    "LightningCallback": "rg_recorder.lightning_callback",
    "Reader": "rg_inspect.reader",
    "Reading": "rg_health.contract",
    "Recorder": "rg_recorder.recorder",
    "Rule": "rg_health.contract",
    "Skipped": "rg_inspect.layout",
    "Slice": "rg_inspect.layout",
    "SweepInfo": "rg_studies.executor",
    "Symptom": "rg_health.contract",
    "Task": "rg_studies.executor",
    "TrainerCallback": "rg_recorder.trainer_callback",
    "figure": "rg_reports.paper",
    "inspect": "rg_inspect.api",
}
