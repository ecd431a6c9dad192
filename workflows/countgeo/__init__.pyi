from .api.demo import demo as demo
from .api.evaluate import evaluate as evaluate
from .api.infer import infer as infer
from .api.inspect import inspect as inspect
from .api.plots import plots as plots
from .api.recount import recount as recount
from .api.refine import refine as refine
from .api.report import report as report
from .api.train import train as train
from .errors import ClusterError as ClusterError
from .errors import InputError as InputError
from .errors import ModelError as ModelError

__version__: str
