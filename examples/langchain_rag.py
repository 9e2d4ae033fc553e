"""Embeds, reranks and answers through one cluster, with LangChain's own OpenAI and Cohere classes.

pip install langchain-openai langchain-cohere numpy
cleave serve --model HuggingFaceTB/SmolLM2-135M-Instruct --model sentence-transformers/all-MiniLM-L6-v2 \
    --model cross-encoder/ms-marco-MiniLM-L6-v2
"""

import os

from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

url = os.environ.get("CLEAVE_URL", "http://127.0.0.1:8000")
chat = ChatOpenAI(model="HuggingFaceTB/SmolLM2-135M-Instruct", base_url=f"{url}/v1", api_key="none", temperature=0)
embedder = OpenAIEmbeddings(
    model="sentence-transformers/all-MiniLM-L6-v2",
    base_url=f"{url}/v1",
    api_key="none",
    check_embedding_ctx_length=False,  # or it would send the token ids of OpenAI's models
)
reranker = CohereRerank(model="cross-encoder/ms-marco-MiniLM-L6-v2", base_url=url, cohere_api_key="none", top_n=1)

notes = [
    "The lighthouse on Gull Island is painted red and white.",
    "Bread rises best in a warm kitchen.",
    "The Gull Island lighthouse was built in 1874.",
    "The ferry to Gull Island leaves at nine.",
    "A violin has four strings.",
]
question = "When was the lighthouse built?"

found = InMemoryVectorStore.from_texts(notes, embedder).similarity_search(question, k=3)
(best,) = reranker.compress_documents(found, question)
answer = chat.invoke(f"{best.page_content}\n\n{question}", max_tokens=40)

print("Found:", [document.page_content for document in found])
print(f"Best, at {best.metadata['relevance_score']:.2f}:", best.page_content)
print("Answer:", answer.content)
