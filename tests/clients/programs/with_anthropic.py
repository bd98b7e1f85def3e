import sys

import anthropic
from weather import INSTRUCTIONS, MODEL, QUESTION, Report, get_weather

runner = anthropic.Anthropic(max_retries=0).beta.messages.tool_runner(
    model=MODEL,
    max_tokens=1000,
    system=INSTRUCTIONS,
    messages=[{"role": "user", "content": QUESTION}],
    tools=[anthropic.beta_tool(get_weather)],
    output_format=Report,
    stream=sys.argv[2] == "stream",
    max_iterations=3,
)
print(runner.until_done().parsed_output.model_dump_json())
