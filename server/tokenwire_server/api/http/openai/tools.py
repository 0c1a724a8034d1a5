"""The tools of chat completions and of responses. The first nests each in `function`."""

from tokenwire_server.api.http.chats import ChatBuilder, function_of, is_function
from tokenwire_server.api.http.fields import Fields
from tokenwire_server.core import limits
from tokenwire_server.core.errors import invalid
from tokenwire_server.core.types import ToolChoice

_SEPARATOR = "."  # OpenAI allows it in no name, so a qualified one is unique.


def read_tools(body: Fields, chat: ChatBuilder) -> dict[str, tuple[str, str]]:
    """Return the namespace and the plain name of each tool that is in one, by its full name.

    Agents offer hosted tools to any model. Those are left out, since only functions can be shown.
    """
    allowed, namespaced = _read_choice(body, chat), dict[str, tuple[str, str]]()
    tools = [("", tool) for tool in body.objects("tools", limits.TOOLS)]
    for namespace, tool in tools:
        if tool.peek("type") == "namespace" and not namespace:
            tool.take("type", str)
            name = tool.need("name", str)
            tools += [(name, inner) for inner in tool.objects("tools", limits.TOOLS)]
        elif is_function(tool):
            function = function_of(tool)
            full = full_name(namespace, name := function.need("name", str))
            if allowed is None or full in allowed:
                chat.add_tool(full, function)
                namespaced |= {full: (namespace, name)} if namespace else {}
    if missing := (allowed or set()).difference(tool.name for tool in chat.tools):
        raise invalid("tool_choice", f"{min(missing)!r} is not one of the tools")
    return namespaced


def called_name(function: Fields) -> str:
    return full_name(function.take("namespace", str) or "", function.need("name", str))


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}{_SEPARATOR}{name}" if namespace else name


def _read_choice(body: Fields, chat: ChatBuilder) -> set[str] | None:
    """Return the names of the tools that are allowed, if not all are."""
    if not isinstance(body.peek("tool_choice"), dict):
        chat.choose_mode(body.word("tool_choice", "auto", "none", "required", default="auto"))
        return None
    choice = body.object("tool_choice")
    choice.refuse("disable_parallel_tool_use", "is not for this route; use parallel_tool_calls")
    if choice.peek("type") != "allowed_tools":
        chat.tool_choice = ToolChoice(name=called_name(function_of(choice)))
        return None
    choice.take("type", str)
    choice = choice.object("allowed_tools") if "allowed_tools" in choice else choice
    chat.choose_mode(choice.word("mode", "auto", "required", default="auto"))
    return {called_name(function_of(tool)) for tool in choice.objects("tools", limits.TOOLS)}
