"""The command lines of runc and crun, read just far enough to find the command and its files."""

# Every other option is a switch.
GLOBAL_VALUES = ("root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager")
CREATE_VALUES = ("bundle", "config", "console-socket", "pidfd-socket", "pid-file", "preserve-fds")
SHORT = {"b": "bundle", "f": "config", "r": "resources", "h": "help", "?": "help"}


class Call:
    def __init__(self, words: list[str]) -> None:
        self.words = words
        self.command = ""
        self.command_at = len(words)
        self.container = ""
        self.wants_help = False
        self.options: dict[str, str] = {}
        self.positions: dict[str, int] = {}  # the word that ends with each option's value

    def config_path(self) -> str:
        # crun resolves any other name before it enters the bundle.
        if (config := self.options.get("config", "config.json")) != "config.json":
            return config
        return f"{self.options.get('bundle') or '.'}/config.json"


def parse(words: list[str]) -> Call:
    call = Call(words)
    position = 0
    options_ended = False
    while position < len(words):
        word = words[position]
        if word == "--" and not options_ended:
            options_ended = bool(call.command)
        elif word.startswith("-") and word != "-" and not options_ended:
            position = _option(call, position)
        elif not call.command:
            call.command, call.command_at = word, position
            if word not in ("create", "run", "update"):
                break
        elif not call.container:
            call.container = word
        position += 1
    return call


def _option(call: Call, position: int) -> int:
    """Note the option at `position`, and return the position of its last word."""
    word = call.words[position]
    name, equals, value = word.lstrip("-").partition("=")
    if call.command == "update":
        known: tuple[str, ...] = ("resources",)
    else:
        known = CREATE_VALUES if call.command else GLOBAL_VALUES
    if word.startswith("--"):  # crun takes any unambiguous start of a name
        matches = [option for option in known if name and option.startswith(name)]
        if name not in known and len(matches) == 1:
            name = matches[0]
    elif call.command and name not in known and name not in ("detach", "debug", "help"):
        letters = word[1:].lstrip("d")  # crun joins short options: -db DIR, -bDIR
        if SHORT.get(letters[:1]) in known:
            name, equals, value = letters[0], letters[1:], letters[1:].removeprefix("=")
    name = SHORT.get(name, name)
    call.wants_help |= name in ("help", "usage")
    # Each limit that `update` can set has a value too.
    takes_value = name in known or (call.command == "update" and name != "help")
    if takes_value and not equals and position + 1 < len(call.words):
        position += 1
        value = call.words[position]
    if name in known:
        call.options[name], call.positions[name] = value, position
    return position
