"""Lists the English phrases by which the rules read prompts, replies and results.

Each entry is a small pattern, an example of what it matches, and an agent in whose prompts, code or
published runs that example occurs. A pattern usually covers more wordings than that agent uses.
An entry whose source is `NO_KNOWN_AGENT` has a made-up example.

To support another wording, add an entry to its group. A test checks it against its example.
"""

import re
from typing import NamedTuple

AUTOGEN = "AutoGen 0.2"
CLINE = "Cline"
CODEX = "Codex"
INTERCODE = "InterCode"
LANGCHAIN = "LangChain's classic agents"
MINI_SWE_AGENT = "mini-swe-agent"
OPENAI_AGENTS = "OpenAI Agents SDK"
OPENHANDS = "OpenHands"
REFLEXION = "Reflexion's ReAct agent"
REPAIR_AGENT = "RepairAgent"
SMOLAGENTS = "smolagents"
SWE_AGENT = "SWE-agent"
TAU_BENCH = "tau-bench"
TAU_BENCH_CUSTOMER = "tau-bench's simulated customer"
NO_KNOWN_AGENT = "no real agent is known as the source"


class Phrase(NamedTuple):
    """Holds one regular expression, a text that it matches, and where that text comes from."""

    pattern: str
    example: str
    source: str


class Group:
    """Compiles phrases that mean the same into one `regex`, which tries them in order.

    `before` and `after` are patterns that surround whichever phrase matches.
    """

    def __init__(self, *phrases: Phrase, before: str = "", after: str = "", flags: int = 0) -> None:
        self.phrases = phrases
        self.before = before
        self.after = after
        self.alternatives = "|".join(phrase.pattern for phrase in phrases)
        self.regex = re.compile(f"{before}(?:{self.alternatives}){after}", flags)


# What a prompt says. These groups are matched against text in lower case.

_ENVIRONMENT = (
    r"(?:an?|the) (?:\w+ ){0,2}(?:shell|terminal|computer|environment|system|database|browser"
    r"|sandbox|interpreter|repl|household|game)\b"
)
_RESULT = r"(?:outputs?|results?|observations?|feedback|stdout)\b"
# Search results are left out, because a program also passes them on with a person's question.
_SOME_RESULT = rf"(?:(?!search)\w+ ){{0,4}}?{_RESULT}"
_RUNS_IT = r"(?:then )?(?:run|execute)s? (?:it|th|your|each)"

# The model's actions will be run, or their results will come back.
PROMISE_OF_RESULTS = Group(
    Phrase(
        r"\bobservations?\b\W{0,3}(?:\d|[:,>]|will|steps?\b|and\b)", "observation steps", REFLEXION
    ),
    Phrase(
        rf"\binteract\w* [^.\n]{{0,30}}with {_ENVIRONMENT}",
        "interact with a computer",
        MINI_SWE_AGENT,
    ),
    Phrase(
        rf"\bwait for (?:an?|the) \w+ from {_ENVIRONMENT}",
        "wait for a response from the shell",
        SWE_AGENT,
    ),
    Phrase(
        r"(?:action|command|tool|code|query|reply)s?\b[^.\n]{0,30}"
        r" (?:will (?:then )?be|gets?) (?:executed|run)\b",
        "your code will be run",
        NO_KNOWN_AGENT,
    ),
    Phrase(r"it will be executed", "it will be executed", NO_KNOWN_AGENT),
    Phrase(r"for the user to execute", "for the user to execute", AUTOGEN),
    Phrase(rf"\b(?:i|we)(?: will|'ll) {_RUNS_IT}", "i will run it", NO_KNOWN_AGENT),
    Phrase(
        rf"(?:system|program|environment)(?: will)? {_RUNS_IT}",
        "system executes the",
        MINI_SWE_AGENT,
    ),
    Phrase(
        rf"(?:you|will|'ll)(?: then)? (?:see|get|receive|be given|be shown) {_SOME_RESULT}",
        "will get the result",
        SMOLAGENTS,
    ),
    Phrase(rf"(?:give|send)s? (?:back|you) {_SOME_RESULT}", "give back output", INTERCODE),
    Phrase(rf"wait for {_SOME_RESULT}", "wait for feedback", SWE_AGENT),
    Phrase(
        rf"{_RESULT} [^.\n]{{0,40}}(?:returned|sent|fed|given|shown|comes?) (?:back|to you)",
        "the output is sent back",
        NO_KNOWN_AGENT,
    ),
    Phrase(
        r"\bexact(?:ly)? one (?:\w+ ){0,3}(?:action|tool)s?\b", "exactly one action", MINI_SWE_AGENT
    ),
    Phrase(r"\bone (?:action|tool) (?:per|at a time)", "one action per", LANGCHAIN),
)
# The model is told how to reply.
INSTRUCTION = Group(
    Phrase(
        r"your (?:\w+ )?(?:repl|respon|output|action|command|turn)", "your sql command", INTERCODE
    ),
    Phrase(r"\b(?:reply|respond|action)", "action", REFLEXION),
    Phrase(r"observation", "observation", REFLEXION),
)


# What a reply says

# A label that starts a line and introduces an action. The group `word` is the label's word.
ACTION_LABEL = Group(
    Phrase(r"action", "Action 1:", INTERCODE),
    Phrase(r"tool|command", "Tool:", NO_KNOWN_AGENT),
    before=r"^[ \t*#>]*(?P<word>",
    after=r")(?: ?\d+)?\**:\**[ \t]*",
    flags=re.I | re.M,
)
# A label that introduces the action's arguments
ARGUMENTS_LABEL = Group(
    Phrase(r"input", "Action Input:", LANGCHAIN),
    Phrase(r"arguments|args|parameters", "Args:", NO_KNOWN_AGENT),
    before=r"\s*\**(?:(?:action|tool)[ _]?\d* ?)?",
    after=r"(?: \d+)?\**:\**",
    flags=re.I,
)
# A label that starts a line and ends the action before it
LABEL_AFTER_AN_ACTION = Group(
    Phrase(r"observation", "Observation:", LANGCHAIN),
    Phrase(r"thought", "Thought:", LANGCHAIN),
    Phrase(r"pause", "PAUSE", NO_KNOWN_AGENT),
    before=r"^",
    after=r"\b",
    flags=re.I | re.M,
)
# A word in the name of an XML tag that holds an action
ACTION_TAG_WORD = Group(
    Phrase(r"tool", "<tool>", LANGCHAIN),
    Phrase(r"function", "<function=", OPENHANDS),
    Phrase(r"code", "<code>", SMOLAGENTS),
    Phrase(r"invoke|exec|action|command|bash|shell|python|sql|search", "<shell>", NO_KNOWN_AGENT),
    flags=re.I,
)
# The whole name of an XML tag that does not name the tool itself, but wraps a call to it
WRAPPER_TAG = Group(
    Phrase(r"tool", "tool", LANGCHAIN),
    Phrase(r"function", "function", OPENHANDS),
    Phrase(r"action", "use_action", NO_KNOWN_AGENT),
    before=r"(\w+:)?(use_)?",
    after=r"s?(_(calls?|use|code))?",
    flags=re.I,
)
# The whole name of an action that runs no tool: it ends the work, speaks to the user, or thinks
NAME_OF_NO_TOOL = Group(
    Phrase(r"final([ _]?(answer|response))?", "final_answer", SMOLAGENTS),
    Phrase(r"finish(ed)?", "Finish", REFLEXION),
    Phrase(r"(attempt|task)_complet\w+", "attempt_completion", CLINE),
    Phrase(r"done|none|n/a|stop", "done", NO_KNOWN_AGENT),
    Phrase(r"answer|respon(d|se)|reply|say|speak|talk|ask", "reply", NO_KNOWN_AGENT),
    Phrase(
        r"(ask|message|tell)([ _]\w+)?[ _](user|human|question)", "ask_followup_question", CLINE
    ),
    Phrase(r"think(ing)?|thoughts?", "think", TAU_BENCH),
    flags=re.I,
)
# A word in a JSON key that holds the model's reasoning, and not an argument
REASONING_KEY = Group(
    Phrase(r"thought", '"thoughts"', REPAIR_AGENT),
    Phrase(r"think|reason|plan|analysis|explanation|rationale", '"rationale"', NO_KNOWN_AGENT),
    flags=re.I,
)


# What a program puts around a result

# A label that opens a result, and that a person might type or paste too
RESULT_LABEL = Group(
    Phrase(r"observations?", "Observation 1:", INTERCODE),
    Phrase(r"output", "Bourne Shell Output:", INTERCODE),
    Phrase(r"results?", "result of executing that last command is:", REPAIR_AGENT),
    Phrase(r"returned", "Command ls returned:", NO_KNOWN_AGENT),
    Phrase(r"response", "TOOL RESPONSE:", LANGCHAIN),
    Phrase(r"stdout|stderr|feedback", "stdout:", NO_KNOWN_AGENT),
    # A few words or a bracket may come first, but not "no" or a number.
    before=r"(?!no\b|\d)(?:\[[^\n]{0,150}?\] |[^\n:<{]{0,60}?)\b",
    # A number, a few words or a bracket may come before the colon.
    after=(
        r"(?: ?\d+| (?:of|from|for|is|was)\b[^\n:]{0,60}| ?[(\[][^\n:]{0,60})?"
        r"\**:\**(?!\S)"
    ),
    flags=re.I,
)
_RESULT_WORD = RESULT_LABEL.alternatives
_EXIT_CODE = r"(?:exit|return)[ _-]?(?:code|status)"

# An opening of a result that nobody would type
UNMISTAKABLE_OPENING = Group(
    Phrase(r"\W{0,4}observation[ \d]*\W{0,3}[:\n\]]", "Observation:", LANGCHAIN),
    Phrase(r"\W{0,4}(?:tool[ _])?call[ _]id\b", "Call id:", SMOLAGENTS),
    Phrase(r"\W{0,4}(?:tool|function)[ _](?:result|output|resp)", "TOOL RESPONSE:", LANGCHAIN),
    Phrase(
        rf"(?-i:<[a-z_-]{{0,30}}?(?:{_RESULT_WORD}|{_EXIT_CODE}|reminder)[ >])",
        "<returncode>",
        MINI_SWE_AGENT,
    ),
    Phrase(
        rf'\{{.{{0,60}}?"(?:observation|stdout|{_EXIT_CODE})":', '{"stdout": "ok"}', NO_KNOWN_AGENT
    ),
    Phrase(
        rf"\W{{0,4}}{_EXIT_CODE}\W+\d+.{{0,100}}?(?:output|stdout|stderr)\W",
        "exitcode: 0 (execution succeeded)\nCode output:",
        AUTOGEN,
    ),
    Phrase(
        r"\[[a-z]+_\w+[^\n]{0,150}?\] result:", "[write_to_file for 'index.html'] Result:", CLINE
    ),
    flags=re.I | re.S,
)
# XML or JSON that opens a result, and that a person might paste too
DATA_OPENING = Group(
    Phrase(r"<error>", "<error>", MINI_SWE_AGENT),
    Phrase(r"<information>", "<information>", NO_KNOWN_AGENT),
    Phrase(rf'\{{.{{0,60}}?"(?:{_RESULT_WORD})":', '{"result": 4}', NO_KNOWN_AGENT),
    flags=re.S,
)
# An exit code in the first line of a message
STATUS_OPENING = Group(
    Phrase(_EXIT_CODE, "exitcode: 0", AUTOGEN),
    Phrase(r"exit(?:ed with \w+)?", "exited with code 1", NO_KNOWN_AGENT),
    before=r"[^\n]{0,60}?\b",
    after=r"\W+-?\d",
    flags=re.I,
)
# A first word that reports a failure. It belongs to the result, even if a label follows.
ERROR_WORD = Group(
    Phrase(r"\w*error", "Error:", TAU_BENCH),
    Phrase(r"failure", "Failure:", REPAIR_AGENT),
    Phrase(r"failed|\w*exception", "Failed:", NO_KNOWN_AGENT),
    before=r"\W*",
    after=r"\b",
    flags=re.I,
)
# A line with the id of the tool call
CALL_ID_LINE = Group(
    Phrase(r"^(?:tool[ _])?call[ _]id: ?\S+\n", "Call id: call_1\n", SMOLAGENTS),
    flags=re.I | re.M,
)
# A line before the result that numbers the agent's step. Inside a result, the same words may be
# the progress of what the tool runs.
STEP_NUMBER_LINE = Group(
    Phrase(r"\W*step\W{1,2}\d+(?: ?(?:of|/) ?\d+)?\W*\n", "Step 2 of 9\n", NO_KNOWN_AGENT),
    flags=re.I,
)
# A count of the agent's turns, before or after the result
TURN_COUNTER = Group(
    Phrase(r"(?:\w+ ){0,3}turn\W{1,2}\d+ ?(?:of|/) ?\d+", "Turn 2 of 9", NO_KNOWN_AGENT),
    Phrase(
        r"(?:\w+\W{1,2}){0,5}\d+ (?:more )?(?:steps?|turns?|rounds?|attempts?|actions?)"
        r" (?:left|remaining)",
        "3 steps left",
        NO_KNOWN_AGENT,
    ),
    before=r"\W*",
    flags=re.I,
)
# The tag of a note that follows the result. The group `tag` is its name.
REMINDER_TAG = Group(
    Phrase(r"environment", "\n<environment_details>", CLINE),
    Phrase(r"reminder", "\n<reminder>", NO_KNOWN_AGENT),
    before=r"\n<(?P<tag>[\w-]*",
    after=r"[\w-]*)>",
)


# What a program says when it rejects a reply

_FORM = (
    r"(?:format\w*|json|xml|actions?|code (?:block|snippet|blob)s?|tools?(?: calls?)?"
    r"|function calls?|commands?)"
)
_SOME_FORM = rf"(?:\S+ ){{0,3}}?{_FORM}\b"

# The reply was in the wrong form.
COMPLAINT = Group(
    Phrase(
        rf"(?:invalid|incorrect|malformed|wrong|missing|no valid) {_SOME_FORM}",
        "Invalid Format",
        LANGCHAIN,
    ),
    Phrase(
        rf"not (?:a |in the )?(?:valid|correct|required|right) {_SOME_FORM}",
        "not valid JSON",
        LANGCHAIN,
    ),
    Phrase(rf"exactly one {_SOME_FORM}", "EXACTLY ONE action", MINI_SWE_AGENT),
    Phrase(
        r"(?:must|should|(?:did|does) ?n[o']t) (?:\w+ )?"
        rf"(?:contain|include|use|follow|provide|call|match) {_SOME_FORM}",
        "did not use a tool",
        CLINE,
    ),
    Phrase(rf"no {_FORM} (?:\w+ )?(?:found|detected|provided)", "No action found", NO_KNOWN_AGENT),
    Phrase(r"(?:format\w*|pars(?:e|ing)|tool call) error", "Format error", MINI_SWE_AGENT),
    Phrase(
        r"(?:parse|parsing) (?:of )?(?:the |your |llm |model )*"
        r"(?:output|response|reply|action|code|tool call)",
        "Could not parse LLM output",
        LANGCHAIN,
    ),
    before=r"\b",
    flags=re.I,
)
# A word that shows that a complaint is about the model's reply
WORD_ABOUT_A_REPLY = Group(
    Phrase(r"respon|reply|output", "your previous response", CLINE),
    Phrase(r"format|error|pars", "Format error", MINI_SWE_AGENT),
    Phrase(r"action|tool|block", "EXACTLY ONE action", MINI_SWE_AGENT),
    flags=re.I,
)


# What a person writes

_END_OF_WORD = r"\b(?![-/:=])"  # and not a part of a path, a flag or an assignment

# A sign that a person typed a line
TYPED_BY_A_PERSON = Group(
    Phrase(rf"\b(?:i|i'm|i've|my|me){_END_OF_WORD}", "I need to", TAU_BENCH_CUSTOMER),
    Phrase(rf"\b(?:thanks?|thx|please){_END_OF_WORD}", "Thank you", TAU_BENCH_CUSTOMER),
    Phrase(rf"\b(?:can|could|would) you{_END_OF_WORD}", "Can you", TAU_BENCH_CUSTOMER),
    Phrase(
        rf"\b(?:why|still|(?:does|did|is|wo)n'?t work){_END_OF_WORD}",
        "it doesn't work",
        NO_KNOWN_AGENT,
    ),
    Phrase(r"\?\s*$", "possible?", TAU_BENCH_CUSTOMER),
    flags=re.I,
)
# A first line in which the writer speaks of themselves
FIRST_PERSON = Group(
    Phrase(r"I|[Mm]y|me", "I need to", TAU_BENCH_CUSTOMER),
    before=r"[^\n]{0,200}\b",
    after=r"\b",
)
# A whole message of up to four words that only tells the model to go on
NUDGE = Group(
    Phrase(r"please|continue|go|on|ahead|keep|going|more|next", "keep going", NO_KNOWN_AGENT),
    Phrase(r"try|again|retry|proceed", "try again", NO_KNOWN_AGENT),
    Phrase(r"ok(?:ay)?|y(?:es)?|no?", "ok", NO_KNOWN_AGENT),
    before=r"\W*(?:",
    after=r"\W*){1,4}",
    flags=re.I,
)
# The label of a person's turn, in a transcript that is sent as one prompt
SPEAKER_LABEL = Group(
    Phrase(r"human", "Human:", LANGCHAIN),
    Phrase(r"q|question", "Question:", REFLEXION),
    Phrase(r"user|customer|me|you", "Customer:", NO_KNOWN_AGENT),
    before=r"\W*",
    after=r"[ \d]*\W{0,2}[:>\n]",
    flags=re.I,
)


# What the result of a tool says

# A search found nothing.
NOTHING_FOUND = Group(
    Phrase(r"(no|0|zero) (\w+ ){0,2}(results?|match(es)?|hits?)\b", "No results found", SMOLAGENTS),
    # "No errors found" is good news, and not an empty search.
    Phrase(
        r"no (?!(\w+ )?(issues|errors|problems|warnings|vulnerabilities|conflicts))"
        r"(\w+ ){0,3}found\b",
        "No files found",
        CLINE,
    ),
    Phrase(r"(nothing|not) found(\.?$|:| for| in)", "order not found", TAU_BENCH),
    Phrase(r"found (nothing|no|0)\b", "Found 0 occurrences", SMOLAGENTS),
    Phrase(r"(could ?n[o']t|did ?n[o']t) find\b", "Could not find", REFLEXION),
    before=r"\b",
    flags=re.I,
)
# The opening of an error message. "Error correction is a field of study" is not one.
ERROR_OPENING = Group(
    Phrase(r"((execution|tool|fatal|runtime) )?error", "Error executing", INTERCODE),
    Phrase(r"[\w.]+Error|[\w.]*Exception", "KeyError: 'id'", NO_KNOWN_AGENT),
    Phrase(r"fatal|failure", "Failure:", REPAIR_AGENT),
    Phrase(r"an error occurred", "An error occurred while running", OPENAI_AGENTS),
    Phrase(r"((command|execution|tool|action) )?failed", "Command failed:", NO_KNOWN_AGENT),
    before=r"\W{0,4}",
    after=r"\b(:|>|\]| (while|executing|calling|running|\d{3,4})\b| in \w+:)",
    flags=re.I,
)
# A line that only announces an error
ERROR_HEADING = Group(
    Phrase(r"Error", "Error:\n", SMOLAGENTS),
    Phrase(r"ERROR", "ERROR:\n", OPENHANDS),
    before=r"^",
    after=r":\r?$",
    flags=re.M,
)
# The line of a Python traceback that names the exception
EXCEPTION_LINE = Group(
    Phrase(r"^[\w.]*(Error|Exception|Interrupt|Exit)\b", "AttributeError:", MINI_SWE_AGENT),
    flags=re.M,
)
# An error of a shell or a command, after the name of the program that reports it
SHELL_ERROR = Group(
    Phrase(r"command not found", "The: command not found", INTERCODE),
    Phrase(r"No such file or directory", "'/system': No such file or directory", INTERCODE),
    Phrase(r"Permission denied", "cat: a: Permission denied", NO_KNOWN_AGENT),
    Phrase(r"[Ss]yntax error|unexpected EOF", "line 1: unexpected EOF", INTERCODE),
    Phrase(
        r"(invalid|unrecognized|unknown) (option|argument|predicate)",
        "df: invalid option",
        INTERCODE,
    ),
    Phrase(r"missing (operand|argument)", "rm: missing operand", NO_KNOWN_AGENT),
    before=r"[^\n:]{1,40}: [^\n]{0,200}?",
)
# A statement of an exit code, with any brackets or tags around it. The group `code` is the number.
EXIT_CODE = Group(
    Phrase(r"(exit|return)[ _]?(code|status)", "<returncode>1</returncode>", MINI_SWE_AGENT),
    Phrase(r"exited with( \w+)?", "[Process exited with 1]", NO_KNOWN_AGENT),
    before=r"[\[(<]?(\w+ ){0,4}",
    # No sentence may go on after the number, as in "Exit code 137 means that it was killed".
    after=r"\W{1,3}?(?P<code>-?\d{1,4})\b(?! (?-i:[a-z]))(</\w+>|[])\.])?",
    flags=re.I,
)
# The lines before the output of a command. The group `code` is its exit code, if it has ended.
COMMAND_HEADER = Group(
    Phrase(
        r"(Command: .{0,2000}?\n)?Chunk ID: \w+\nWall time: [^\n]*\n"
        r"(Process (exited with code (?P<code>-?\d{1,4})|running [^\n]*)\n)?"
        r"(Original token count: \d+\n)?Output:\n?",
        "Chunk ID: 2a5556\nWall time: 0.01 seconds\nProcess exited with code 3\nOutput:\n",
        CODEX,
    ),
    flags=re.S,
)
# The whole of a JSON key that holds an exit code
EXIT_CODE_KEY = Group(
    Phrase(r"(exit|return)_?(code|status)", "returncode", MINI_SWE_AGENT),
    flags=re.I,
)
# An XML element around a result. The group `content` is the result.
RESULT_ELEMENT = Group(
    Phrase(r"output", "<output>\n</output>", MINI_SWE_AGENT),
    Phrase(r"observation", "<observation>64 degrees</observation>", LANGCHAIN),
    Phrase(r"stdout|result|tool_\w+", "<stdout>ok</stdout>", NO_KNOWN_AGENT),
    before=r"<(?P<tag>",
    after=r")>(?P<content>.*)</(?P=tag)>",
    flags=re.S,
)
# The start of a JSON key that an error object may have
ERROR_OBJECT_KEY = Group(
    Phrase(r"error|message|detail|reason|hint", "error", NO_KNOWN_AGENT),
    Phrase(r"code|status|success|ok$|type", "status_code", NO_KNOWN_AGENT),
    Phrase(r"request_?id|retry", "retry_after", NO_KNOWN_AGENT),
    flags=re.I,
)
