import sys

from pydantic_ai import Agent, NativeOutput, ToolOutput
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from weather import INSTRUCTIONS, MODEL, QUESTION, Report, get_weather

api, answer_by = sys.argv[1:]
model = {"chat": OpenAIChatModel, "responses": OpenAIResponsesModel, "messages": AnthropicModel}[api](MODEL)
output_type = ToolOutput(Report, name="Report") if answer_by == "call" else NativeOutput(Report)
agent = Agent(model, instructions=INSTRUCTIONS, tools=[get_weather], output_type=output_type, retries=0)
print(agent.run_sync(QUESTION).output.model_dump_json())
