// node loop.mjs CLIENT URL: runs one client's tool loop, and prints what came of it as JSON.

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import OpenAI from "openai";
import { z } from "zod";

const [name, url] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey: "unused" };
const openai = new OpenAI({ ...settings, maxRetries: 0 });
const question = { role: "user", content: "What is the weather like?" };
const place = z.object({ city: z.string() });
const spec = { name: "get_weather", description: "The weather.", parameters: z.toJSONSchema(place) };
const asked = [];

function getWeather({ city }) {
  asked.push(city);
  return `Mild in ${city}`;
}

function openaiChat() {
  const tools = [{ type: "function", function: { ...spec, function: getWeather, parse: JSON.parse } }];
  return openai.chat.completions
    .runTools({ model: "m", messages: [question], tools, stream: true })
    .finalContent();
}

async function openaiResponses() {
  const input = [question];
  const tools = [{ type: "function", ...spec }];
  for (;;) {
    const { output } = await openai.responses.stream({ model: "m", input, tools }).finalResponse();
    const calls = output.filter((item) => item.type === "function_call");
    if (calls.length === 0) return output.at(-1).content[0].text;
    input.push(...output);
    for (const { call_id, arguments: text } of calls) {
      input.push({ type: "function_call_output", call_id, output: getWeather(JSON.parse(text)) });
    }
  }
}

async function aiSdk(model, options = {}) {
  let failure;
  const result = streamText({
    model,
    messages: [question],
    tools: { get_weather: tool({ inputSchema: place, execute: getWeather }) },
    stopWhen: stepCountIs(5),
    maxRetries: 0,
    onError: ({ error }) => (failure ??= error), // the AI SDK reports errors, and never throws them
    ...options,
  });
  await result.consumeStream();
  if (failure) throw failure;
  return result.text;
}

const clients = {
  "openai chat": openaiChat,
  "openai responses": openaiResponses,
  "ai-sdk chat": () => aiSdk(createOpenAICompatible({ name: "burstgate", ...settings })("m")),
  "ai-sdk responses": () =>
    aiSdk(createOpenAI(settings).responses("m"), { providerOptions: { openai: { store: false } } }),
  "ai-sdk responses with store": () => aiSdk(createOpenAI(settings).responses("m")),
  "ai-sdk messages": () => aiSdk(createAnthropic(settings)("m"), { maxOutputTokens: 1000 }),
};

try {
  console.log(JSON.stringify({ answer: await clients[name](), asked }));
} catch (error) {
  console.log(JSON.stringify({ error: error.message ?? JSON.stringify(error), asked }));
}
