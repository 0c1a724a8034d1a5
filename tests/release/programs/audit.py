"""An extension that relies on what the release's manual says: `on_output` runs on an event loop."""

import asyncio


class _Audit:
    def __init__(self):
        self._tasks, self._texts = [], []

    def on_input(self, text, role):
        return "".join(self._texts) if text == "report" else text

    def on_output(self, text, last):
        self._tasks.append(asyncio.get_running_loop().create_task(self._note(text)))
        return text

    async def _note(self, text):
        await asyncio.sleep(0)
        self._texts.append(text)


audit = _Audit()
