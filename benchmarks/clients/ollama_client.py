import ollama
from worker import HOST, get_price, work

client = ollama.Client(HOST)


def run(prompt):
    messages = [{"role": "user", "content": prompt}]
    while True:
        messages.append(message := client.chat("m", messages, tools=[get_price]).message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = get_price(**call.function.arguments)
            messages.append({"role": "tool", "content": result, "tool_name": call.function.name})


def stream(prompt):
    chunks = client.chat("m", [{"role": "user", "content": prompt}], tools=[get_price], stream=True)
    return "".join(chunk.message.content for chunk in chunks)


def with_cassette(mode):
    def job(path):
        import vcr

        with vcr.use_cassette(f"{path}.yaml", record_mode=mode, match_on=["method", "uri", "body"]):
            return run("calls 9")

    return job


work(run=run, stream=stream, record=with_cassette("all"), replay=with_cassette("none"))
