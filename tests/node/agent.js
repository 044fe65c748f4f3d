// Asks each argument, or else standard input, plain and then streamed.
import { readFileSync } from "node:fs";
import OpenAI from "openai";

const client = new OpenAI();
const given = process.argv.slice(2);
for (const content of given.length ? given : [readFileSync(0, "utf8")]) {
  const request = { model: "m", messages: [{ role: "user", content }] };
  console.log((await client.chat.completions.create(request)).choices[0].message.content);
  let text = "";
  for await (const chunk of await client.chat.completions.create({ ...request, stream: true })) {
    text += chunk.choices[0].delta.content ?? "";
  }
  console.log(text);
}
