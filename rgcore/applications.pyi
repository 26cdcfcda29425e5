from rg_health.contract import Alert as Alert
from rg_health.contract import JobHealth as JobHealth
from rg_health.contract import LayerHealth as LayerHealth
from rg_health.contract import Reading as Reading
from rg_health.contract import Rule as Rule
from rg_health.contract import Symptom as Symptom
from rg_inspect.api import inspect as inspect
from rg_inspect.layout import Inventory as Inventory
from rg_inspect.layout import Layout as Layout
from rg_inspect.layout import Skipped as Skipped
from rg_inspect.layout import Slice as Slice
from rg_inspect.reader import Checkpoint as Checkpoint
from rg_inspect.reader import Reader as Reader
from rg_recorder.recorder import Recorder as Recorder
from rg_reports.paper import figure as figure
from rg_studies.executor import Executor as Executor
from rg_studies.executor import JobIds as JobIds
from rg_studies.executor import SweepInfo as SweepInfo
from rg_studies.executor import Task as Task

HOMES: dict[str, str]
