import sys

import instructor
import openai
from weather import MODEL, QUESTION, Report

client = instructor.from_openai(openai.OpenAI(), mode=instructor.Mode[sys.argv[1]])
report = client.create(model=MODEL, messages=[{"role": "user", "content": QUESTION}], response_model=Report)
print(report.model_dump_json())
