"""The verifiers library's harness `null`, run in this process. The library starts Python anew for each user's turn."""

import ssl
import traceback
from contextlib import AsyncExitStack
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import httpx
import openai
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE

_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loopback is plain HTTP, and loading certificates is slow


class ChatLoop(NullHarness):
    """In a container it is the library's own program."""

    async def setup(self, runtime: Any) -> None:
        if runtime.type != "subprocess":
            await super().setup(runtime)

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        if runtime.type != "subprocess":
            return await super().launch(ctx, trace, runtime, endpoint, secret, mcp_urls, data, tool_interception_url)
        program = _program()
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        flags = SimpleNamespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        http: Any = httpx.AsyncClient(verify=_NO_TLS, trust_env=False, timeout=None)
        try:
            async with http, AsyncExitStack() as stack:
                client = openai.AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None, http_client=http)
                tools, dispatch, connections = await program.connect_mcp({"mcpServers": servers}, stack)
                model = program.Compactor(client, ctx.model, tools, enabled=False, threshold=None)
                await program.run_chat_loop(flags, model, messages, dispatch, connections, http)
        except openai.APIError:  # the library knows why the call was refused, and whether that is an error
            return vf.ProgramResult(1, "", traceback.format_exc())
        except SystemExit as error:  # it has lost its connection
            return vf.ProgramResult(error.code, "", traceback.format_exc())
        except Exception as error:  # a tool's own errors are results, so this is its server's
            raise vf.ToolsetError(f"A tool server failed with {error!r}") from error
        return vf.ProgramResult(0, "", "")


@cache
def _program() -> Any:
    """Return the library's program as a module. Its parts work only when they are joined like this."""
    module = ModuleType("verifiers_chat_program")
    exec(compile(CHAT_PROGRAM_SOURCE, module.__name__, "exec"), vars(module))
    return module
