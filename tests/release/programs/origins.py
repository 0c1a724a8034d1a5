"""Print the folder of each named package, and the version whose entry point gives `serve`."""

import json
import sys
from importlib import import_module
from importlib.metadata import entry_points

(serve,) = entry_points(group="tokenwire.commands", name="serve")
folders = {name: import_module(name).__path__[0] for name in sys.argv[1:]}
print(json.dumps(folders | {"serve": serve.dist.version}))
