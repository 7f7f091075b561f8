import sys

from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models import get_model

name, model_class = {"tools": ("mini", "litellm"), "text": ("mini_textbased", "litellm_textbased")}[
    sys.argv[1]
]
config = get_config_from_spec(name)
model = get_model("openai/gpt-5", config["model"] | {"model_class": model_class})
agent = DefaultAgent(model, LocalEnvironment(), **config["agent"] | {"step_limit": 30})
print(agent.run("Where is it dry?")["submission"])
