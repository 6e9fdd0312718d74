"""A shell script that sends the findings' requests again, for someone who has only curl."""

import json
import shlex

from kvscrub.commands.live_check.result import Document
from kvscrub.commands.live_check.server import PATH, SALT_PREFIX

_HEAD = """\
#!/bin/sh
# Sends the requests of each finding of `kvscrub check`, and prints the replies that show it.
# Usage: VLLM_API_KEY=... sh THIS_FILE [URL]
url={url}
url=${{1:-$url}}
new_salt={prefix}$(date +%s)-$$

# It takes a salt, the rest of the body, and options for curl. The key stays out of `ps`.
send() {{
    salt=$1 rest=$2
    shift 2
    printf '{{"cache_salt": "%s", %s' "$salt" "$rest" |
        curl -sS "$url{path}" -H 'Content-Type: application/json' -d @- \\
            -H @/dev/fd/3 "$@" 3<<END
${{VLLM_API_KEY:+Authorization: Bearer $VLLM_API_KEY}}
END
}}
"""


def script_for(result: Document) -> str:
    lines = [_HEAD.format(url=shlex.quote(result["url"]), prefix=SALT_PREFIX, path=PATH)]
    for finding in result["findings"]:
        lines.append(f"echo {shlex.quote(finding['summary'])}")
        for step in finding["steps"]:
            for request in step:
                lines.append(f"{_command(request, len(lines))} &")
            lines.append("wait")
        lines.append("")
    return "\n".join(lines)


def _command(request: Document, number: int) -> str:
    body = dict(request["body"])
    salt = body.pop("cache_salt")
    # A cold request needs a new salt in each run. The others may still find the faulty blocks.
    label, salt = ("warm", salt) if salt else ("cold", f'"$new_salt-{number}"')
    command = f"send {salt} {shlex.quote(json.dumps(body).removeprefix('{'))}"
    if request["abort"] == "at once":
        return f"{command} --max-time 0.05 >/dev/null 2>&1"
    if request["abort"] == "after a token":
        return f"{command} --no-buffer 2>/dev/null | head -n 1 >/dev/null"
    if request["shows_it"]:
        return f"printf '{label}: %s\\n' \"$({command} -w ' (%{{time_total}} s)')\""
    return f"{command} >/dev/null"
