"""An agent that acts in code. Its tools are only in its prompt, and results go back as text."""

import ast
import inspect
import re

import openai

ToolError = LookupError


async def use(tool, note):
    try:
        result = tool(note)
        return await result if inspect.isawaitable(result) else result
    except ToolError as error:
        return repr(error)


async def reply(prompt, question, tools):
    by_name = {tool.__name__: tool for tool in tools}
    prompt += f" Functions: [{' '.join(by_name)}]"
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": question}]
    while True:
        with openai.OpenAI(max_retries=0) as client:
            answer = client.chat.completions.create(model="talker", messages=messages)
        text = answer.choices[0].message.content
        if not (calls := re.findall(r"(\w+)\((.*)\)", text)):
            return text
        results = [await use(by_name[name], ast.literal_eval(note)) for name, note in calls]
        messages.append({"role": "assistant", "content": text})
        messages.append({"role": "user", "content": f"Observation: {results}"})
