import sys

from llama_index.core import Document, VectorStoreIndex
from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.postprocessor import SimilarityPostprocessor
from llama_index.llms.openai import OpenAI


class ByWords(BaseEmbedding):
    def _get_text_embedding(self, text):
        return [0.1, float("refund" in text), float("Shipping" in text)]

    def _get_query_embedding(self, query):
        return self._get_text_embedding(query)

    async def _aget_query_embedding(self, query):
        return self._get_text_embedding(query)


texts = {"refunds.md": "A refund takes 5 days.", "shipping.md": "Shipping is free."}
pages = [Document(text=text, metadata={"file_name": name}) for name, text in texts.items()]
index = VectorStoreIndex.from_documents(pages, embed_model=ByWords())
options = {
    "llm": OpenAI("gpt-5"),
    "node_postprocessors": [SimilarityPostprocessor(similarity_cutoff=0.5)],
}
question = "When is my refund due?"
if sys.argv[1] == "chat":
    print(index.as_chat_engine(chat_mode="context", **options).chat(question))
else:
    print(index.as_query_engine(streaming=sys.argv[1] == "stream", **options).query(question))
