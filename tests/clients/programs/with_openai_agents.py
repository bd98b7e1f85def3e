import asyncio
import sys

import agents
from weather import INSTRUCTIONS, MODEL, QUESTION, Report, get_weather


async def main(api, mode):
    agents.set_default_openai_api(api)
    tools = [agents.function_tool(get_weather)]
    agent = agents.Agent("reporter", instructions=INSTRUCTIONS, model=MODEL, tools=tools, output_type=Report)
    if mode == "stream":
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, QUESTION)
    print(result.final_output.model_dump_json())


asyncio.run(main(*sys.argv[1:]))
