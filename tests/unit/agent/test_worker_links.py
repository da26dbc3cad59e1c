import asyncio

from ftjobs.agent.attempts.worker_links import WorkerLinks
from ftjobs.model import worker_messages as messages


def test_a_bad_message_is_reported_and_the_worker_is_still_heard():
    async def scenario():
        heard = asyncio.Queue()
        links = WorkerLinks(lambda rank, message: heard.put_nowait(message))
        await links.start()
        _, writer = await asyncio.open_unix_connection(f"\0{links.address}")
        writer.write(b"junk\n" + messages.encode(0, messages.Failing(True)))
        first, second = await heard.get(), await heard.get()
        writer.close()
        links.close()
        assert "a worker's message was dropped" in first.text and second == messages.Failing(True)

    asyncio.run(scenario())
