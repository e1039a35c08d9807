"""relay.py SOCKET PORT COMMAND...: runs the command, and joins the socket file to its loopback
port."""

import asyncio
import contextlib
import sys


async def pour(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)


async def join(reader, writer):
    try:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[2]))
    except OSError:
        return writer.close()
    await asyncio.gather(pour(reader, far_writer), pour(far_reader, writer))


async def main():
    async with await asyncio.start_unix_server(join, sys.argv[1]):
        return await (await asyncio.create_subprocess_exec(*sys.argv[3:])).wait()


sys.exit(asyncio.run(main()))
