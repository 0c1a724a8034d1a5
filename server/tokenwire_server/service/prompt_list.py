"""Run the prompts of a list that has been admitted, a few at a time."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from tokenwire_server.core.errors import CallError
from tokenwire_server.core.tenants import Tenant
from tokenwire_server.preprocess.pipeline import Plan
from tokenwire_server.service.engine_call import Engine

_POLL_SECONDS = 0.1


async def answer_each(
    plans: list[Plan],
    answer: Callable[[int, Plan], Coroutine[Any, Any, None]],
    engine: Engine,
    tenant: Tenant,
    is_draining: Callable[[], bool],
) -> None:
    """Answer each plan and drop it from the list. The first failure ends the others.

    A full queue loses no answer, since one prompt may always be open. More are opened while there
    is room, up to what fills the slots, so a long list keeps nobody waiting behind all of it.
    """
    choices, count = len(plans[0].choices), len(plans)
    at_once, open_prompts = engine.admission.slots // choices, set[asyncio.Task[None]]()
    plans.reverse()

    def makes_room() -> bool:
        try:
            engine.admission.make_room(tenant, choices)
        except CallError:
            return False
        return True

    try:
        async with asyncio.TaskGroup() as group:
            for index in range(count):
                while open_prompts and not (len(open_prompts) < at_once and makes_room()):
                    _, open_prompts = await asyncio.wait(
                        open_prompts, return_when=asyncio.FIRST_COMPLETED
                    )
                while index and engine.rate_limits.is_overdrawn(tenant) and not is_draining():
                    await asyncio.sleep(_POLL_SECONDS)
                open_prompts.add(group.create_task(answer(index, plans.pop())))
                await asyncio.sleep(0)  # The prompt takes its places in the queue.
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
