// Two turns, each with a tool and a typed answer. Over the Responses API, the second refers to the first by id.
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [api, mode] = process.argv.slice(2);
const options = {
  model: openai[api]("scripted"),
  system: "You report the weather.",
  tools: {
    get_weather: tool({
      description: "Tells the weather in a city.",
      inputSchema: z.object({ city: z.string(), units: z.record(z.string(), z.string()).optional() }),
      execute: async ({ city }) => `Sleet over ${city}`,
    }),
  },
  output: Output.object({ schema: z.object({ city: z.string(), celsius: z.number() }) }),
  stopWhen: stepCountIs(3),
  maxRetries: 0,
};

const messages = [];
const reports = [];
for (const city of ["Oslo", "Bergen"]) {
  messages.push({ role: "user", content: `What is the weather in ${city}?` });
  const result = await (mode === "stream" ? streamText : generateText)({ ...options, messages });
  reports.push(await result.output);
  messages.push(...(await result.response).messages);
}
console.log(JSON.stringify(reports));
