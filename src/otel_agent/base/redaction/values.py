"""Telling a secret from a reference, a placeholder or a description after a secret's name."""

import re

from otel_agent.base.redaction.matches import MARKER_OPENING
from otel_agent.base.redaction.names import Kind, Name, word_set, words_of

MAX_JUDGED_LENGTH = 256  # a longer value is judged by its start, which keeps the time linear
MIN_VOWELS_IN_WORDS = 0.3  # the share is about 0.4 in English, and 0.2 in random letters
_MIN_LENGTH = {Kind.PASSWORD: 4, Kind.KEY: 8, Kind.AMBIGUOUS: 8}

# The thresholds by which a value looks generated
_MIN_DIGITS_IN_LONG_NUMBER = 3
_MIN_LENGTH_WITH_LONG_NUMBER = 10
_MIN_LENGTH_TO_JUDGE_LETTERS = 12
_MIN_LENGTH_TO_JUDGE_VOWELS = 16
_MIN_AVERAGE_WORD_LENGTH = 3
# The thresholds by which it is a long identifier instead
_MIN_WORDS_IN_IDENTIFIER = 4
_MIN_SHARE_OF_WORDS_IN_IDENTIFIER = 0.7

# A value that is filled in later
_TEMPLATE = re.compile(
    r"""
      ^\$[({] | ^\{[{%] | ^<%                   # ${VAR}, $(command), {{ name }}, <%= name %>
    | \$\{\w+\} | \{\{[ .$]*\w+[ .}]            # the same, inside a longer value
    | (?:^|[\s:_/=-]) \#?\{[A-Za-z_.\[\]'()]*\} # a format string
    | %\(\w+\)s | ^%s\W
    """,
    re.VERBOSE,
)
# A whole value that points to a secret, or is some other well-known thing
_REFERENCE = re.compile(
    r"""
      # a variable of the shell, PowerShell or PHP
      \$\$? (?: [A-Z_][A-Z0-9_]* | (?:env:)?[A-Za-z_]+[0-9]? | [0-9] )
        (?: (?:[/:$.]|->) [A-Za-z_/$.]* )?
    | %\w+% | %[sdrv] | @[\w.]+@ | __\w+__     # %VAR%, %s, @var@, __VAR__
    | [:@] [a-z_]+                              # a parameter of SQL
    # <key>, [your key], (optional)
    | <[^<>]*>? | \[[A-Za-z_ -]*\] | \([A-Za-z_ -]*\)?
    | [A-Z]+ (?:_[A-Z]+[0-9]?)+                 # the name of a variable
    | (?: ~ | \.\.? | \$\w+ ) / [\w./-]*        # paths
    | (?: /[a-z_.][a-z0-9_.-]* )+ /?
    | /(?:home|Users|tmp|var|etc|run|opt|mnt|usr|root|app|work|workspace)/.*
    | [A-Z]:\\.*
    | [\w./-]+ \.(?:pem|key|json|txt|crt|p12|pfx|jks|env|ya?ml|html|py|js|ts)
    | [a-z][a-z0-9+]*://.*                      # other rules find the secrets in a URL
    # a lookup, or an encrypted value
    | (?: arn:aws | env[:.(] | vault: | file: | secretref: | os\.environ | process\.env
        | ENC[(\[] | projects/ ) .*
    | \^.*\$ | /\^.* | .*(?:\[0-9|a-z[\]A0]|A-Z[\]a0]).* | .*\\[dwsS][+*{].*  # regular expressions
    # the version of a package, such as "js-token"
    | [\^~<>=]* v?[0-9]{1,3}\.[0-9]{1,3}\.[0-9x]{1,3} (?:-[a-z]+[.0-9]*)?
    | [0-9]{4}-[0-9]{2}-[0-9]{2} (?:[T ][0-9:.+Z]+)?  # a date
    """,
    re.VERBOSE,
)
# "***", "sk-...", "xxxxx", or one character over and over
_MASKED = re.compile(r"\*{3}|\.{3}|…|•|(?i:x{5}|(?<![a-z0-9])x{3,4}(?![a-z0-9]))|^(.)\1*$")
# A value that tells the reader to replace it: "your-api-key", "paste-it-here" or "changeme"
_INSTRUCTION = re.compile(
    r"""
      (?<![a-z0-9])
      (?: your | (?:insert|replace|enter|paste)[\ _-] | (?:dummy|fake|example|sample)[\ _-] )
    | ^[a-z_-]* (?: api[_-]?key | key[_-]?id | test[_-](?:key|token) ) $
    | [\ _-]here$ | placeholder | redacted | change[\ _-]?(?:me|this)
    """,
    re.VERBOSE | re.IGNORECASE,
)
# A value made only of these words gives nothing away.
_PLACEHOLDER_WORDS = word_set("""
    password passwd pass pwd pw passphrase secret secrets token key api apikey access refresh auth
    client private bearer credential credentials my the a an some new old current confirm test
    testing dummy fake mock example sample foo bar baz x sk id user username name email db value
    text string str bytes int integer number bool boolean object any none null nil undefined empty
    blank true false yes no on off not set unset needed used required optional missing invalid wrong
    valid hidden masked removed omitted todo tbd unknown default enabled disabled present ok n
    include omit same origin read write inherit basic oauth varchar char mypassword mysecret
    testpass testpassword lm studio
""")
_PROSE_WORDS = word_set("""
    the a an is are was be been must should cannot can will does do not no to of for in on with or
    and if that this your you please enter required optional invalid incorrect password passwords
    key token secret string least too
""")
# Words that describe a secret: "the ...", "must ..." or "token for ..."
_DESCRIPTION = re.compile(
    r"""
      ^(?: the | an? | is | no | not | please | enter | user | str(?:ing)? ) ,?[ ]
    | \b(?: must | should | cannot | required | optional | invalid | incorrect | wrong | too
          | characters ) \b
    | \b(?: password | key | token | secret ) [ ] (?: for | of | to | is | used | from ) \b
    """,
    re.VERBOSE,
)

_DIGITS = re.compile(r"[0-9]+")
_LETTER = re.compile(r"[A-Za-z]")
_LETTER_OR_DIGIT = re.compile(r"[A-Za-z0-9]")
# Seven consonants in a row, or sixteen letters of one case
_UNPRONOUNCEABLE = re.compile(r"[b-df-hj-np-tv-xz]{7}|[B-DF-HJ-NP-TV-XZ]{7}|[a-z]{16}|[A-Z]{16}")
# A word inside an identifier, with a vowel near its start
_PRONOUNCEABLE = re.compile(r"(?:[A-Z]|(?<![A-Za-z]))(?=[a-z]{0,3}[aeiouy])[a-z]{3,14}(?![a-z])")
_COIN_ADDRESS = re.compile(r"0x[0-9a-fA-F]{40}")
_SCHEME = re.compile(r"(?:Bearer|Basic|Token) ")
# Letters and separators, with at most one digit at the end
_ONLY_WORDS = re.compile(r"[A-Za-z_ ./:*?-]+[0-9]?")


def is_secret(name: Name, value: str) -> bool:
    """Return whether a literal value is a secret, given its name."""
    value = value[:MAX_JUDGED_LENGTH]
    if len(value) < _MIN_LENGTH[name.kind]:
        return False
    scheme = _SCHEME.match(value)
    if scheme and name.kind is not Kind.PASSWORD:
        value = value[scheme.end() :]
    if name.kind is Kind.AMBIGUOUS and not looks_generated(value):
        return False
    if is_placeholder(value, name.text):
        return False
    return not _is_prose(value, name)


def is_placeholder(value: str, name: str = "") -> bool:
    """Return whether the value only stands for a secret, or says where to find one."""
    if MARKER_OPENING in value:
        return True
    if _TEMPLATE.search(value) or _REFERENCE.fullmatch(value):
        return True
    if _MASKED.search(value) or _INSTRUCTION.search(value):
        return True
    if not _LETTER_OR_DIGIT.search(value):  # punctuation, or a label in another script
        return True
    return _has_only_placeholder_words(value, name)


def looks_generated(value: str) -> bool:
    """Return whether the value looks like random characters, and not like words."""
    if " " in value or not _LETTER.search(value):
        return False
    if _COIN_ADDRESS.fullmatch(value):
        return False
    if _is_mostly_words(value):
        return False
    return _has_random_numbers(value) or _has_random_letters(value)


def _has_random_numbers(value: str) -> bool:
    """Return whether the value has several numbers, or is long and has one long number."""
    numbers = _DIGITS.findall(value)
    if not numbers:
        return False
    if len(numbers) > 1:
        return True
    is_long_number = len(numbers[0]) >= _MIN_DIGITS_IN_LONG_NUMBER
    return is_long_number and len(value) >= _MIN_LENGTH_WITH_LONG_NUMBER


def _has_random_letters(value: str) -> bool:
    """Return whether the value's letters are unlike those of words."""
    if len(value) < _MIN_LENGTH_TO_JUDGE_LETTERS:
        return False
    if _UNPRONOUNCEABLE.search(value):
        return True
    can_judge_vowels = value.isalpha() and len(value) >= _MIN_LENGTH_TO_JUDGE_VOWELS
    if can_judge_vowels and share_of_vowels(value) < MIN_VOWELS_IN_WORDS:
        return True
    # Very short words mean that the case changes too often for camelCase.
    return len(words_of(value)) * _MIN_AVERAGE_WORD_LENGTH > len(value)


def _is_mostly_words(value: str) -> bool:
    """Return whether the value is a long identifier that happens to hold numbers.

    An example is `0010_alter_group_name_max_length`.
    """
    words = _PRONOUNCEABLE.findall(value)
    if len(words) < _MIN_WORDS_IN_IDENTIFIER:
        return False
    letters = "".join(words)
    if len(letters) < _MIN_SHARE_OF_WORDS_IN_IDENTIFIER * len(value):
        return False
    return share_of_vowels(letters) >= MIN_VOWELS_IN_WORDS


def share_of_vowels(letters: str) -> float:
    """Return the share of the letters that are vowels, from 0 to 1."""
    vowels = [letter for letter in letters if letter in "aeiouAEIOU"]
    return len(vowels) / len(letters)


def has_prose_words(value: str) -> bool:
    """Return whether the value has a word that is common in sentences about secrets."""
    return not _PROSE_WORDS.isdisjoint(value.lower().replace(".", " ").split())


def _has_only_placeholder_words(value: str, name: str) -> bool:
    """Return whether the value is made of generic words, such as "my-secret-key"."""
    if not _ONLY_WORDS.fullmatch(value):
        return False
    words = {word for word in words_of(value) if not word.isdigit()}
    if words <= _PLACEHOLDER_WORDS:
        return True
    # A constant that repeats its name, as in RESET_PASSWORD = "reset-password"
    return len(words) > 1 and words <= _PLACEHOLDER_WORDS.union(words_of(name))


def _is_prose(value: str, name: Name) -> bool:
    """Return whether the value is a label, a description or an error, and not a passphrase."""
    if " " not in value:
        return False
    if any(looks_generated(word) for word in value.split()):
        return False
    if value[0].isupper():
        return has_prose_words(value)
    if name.text.isupper():
        return False
    return _DESCRIPTION.search(value) is not None
