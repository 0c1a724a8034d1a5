"""Run the prompts of a list that has been admitted, a few at a time."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from tokenwire_server.preprocess.pipeline import Plan
from tokenwire_server.service.admission import Admission


async def answer_each(
    plans: list[Plan],
    answer: Callable[[int, Plan], Coroutine[Any, Any, None]],
    admission: Admission,
) -> None:
    """Answer each plan and drop it from the list. The first failure ends the others.

    One prompt is always open, so a full queue loses no answer. More are opened while the queue has
    room, up to what fills the slots, so a long list keeps nobody waiting behind all of it.
    """
    choices, count = len(plans[0].choices), len(plans)
    at_once, open_prompts = admission.slots // choices, set[asyncio.Task[None]]()
    plans.reverse()
    try:
        async with asyncio.TaskGroup() as group:
            for index in range(count):
                while open_prompts and (
                    len(open_prompts) >= at_once or admission.free_places < choices
                ):
                    _, open_prompts = await asyncio.wait(
                        open_prompts, return_when=asyncio.FIRST_COMPLETED
                    )
                open_prompts.add(group.create_task(answer(index, plans.pop())))
                await asyncio.sleep(0)  # The prompt takes its places in the queue.
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
