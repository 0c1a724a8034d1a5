"""Print what the weights of each named model hold, without the seconds that an engine takes.

The hub's library reads its variables once, so this needs a process of its own.
"""

import json
import sys

from tokenwire_backends import LoadError
from tokenwire_backends.loading.sources import gguf_file, is_gguf, model_folder, model_weights


def resolve(name):
    try:
        if is_gguf(name, None):
            return gguf_file(name, None).path.read_text()
        return [path.read_text() for path in model_weights(name, model_folder(name, None))]
    except LoadError as error:
        return str(error)


print(json.dumps(list(map(resolve, sys.argv[1:]))))
