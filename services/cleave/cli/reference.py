"""Writes docs/settings.md from the settings' declarations."""

from cleave.cli.arguments import flag_name
from cleave.cli.options import shown_default
from cleave.migration.translate import choices
from cleave.settings import SERVICES, Settings, declared

_INTRODUCTION = """\
# Settings

<!-- Written by `make settings-doc` from services/cleave/settings.py. -->

`cleave serve` takes every flag, and a single service takes those that it reads. Each flag has a variable:
`--max-model-len` is `CLEAVE_MAX_MODEL_LEN`. A flag wins over its variable, and that over its key in a
[`--config` file](getting-started.md#a-config-file). [vLLM's and FastDeploy's flags](migrating.md) are taken too. In a
variable, commas separate a list's values. A list may also be given as JSON, such as `'["a", "b"]'`. Give secrets in
variables or the file, because other users of the host can see flags.

| Flag | Default | Read by | Meaning |
|---|---|---|---|"""


def reference() -> str:
    lines = [_INTRODUCTION]
    for setting, field in Settings.model_fields.items():
        flag = declared(field)
        readers = "all" if flag.roles == SERVICES else ", ".join(flag.roles) or "serve"
        options = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
        meaning = f"{flag.help} Takes {options}." if options else flag.help
        lines.append(f"| `{flag_name(setting)}` | {shown_default(setting, field)} | {readers} | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference())
