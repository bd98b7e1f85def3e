import sys

from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from weather import INSTRUCTIONS, MODEL, QUESTION, Report, get_weather

api, answer_by = sys.argv[1:]
if api == "messages":
    model = ChatAnthropic(model=MODEL)
else:
    model = ChatOpenAI(model=MODEL, use_responses_api=api == "responses")
strategy = ToolStrategy if answer_by == "call" else ProviderStrategy
agent = create_agent(model, [get_weather], system_prompt=INSTRUCTIONS, response_format=strategy(Report))
result = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]}, {"recursion_limit": 8})
print(result["structured_response"].model_dump_json())
