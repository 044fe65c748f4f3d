"""The known classes whose objects are not data: connections, clients, loggers and contexts.

They are known by name, so that none of their packages is imported.
"""

import re
from functools import lru_cache

# In these packages, a class is a connection or a client if its name ends like one.
_PACKAGES = """
    aiobotocore aiohttp aiomysql aiosmtplib aiosqlite anthropic asyncpg azure boto3 botocore
    cassandra chromadb clickhouse_connect cohere docker duckdb _duckdb elasticsearch fastmcp google
    groq grpc http httpcore httpcore2 httpx httpx2 kafka langfuse langsmith mcp mistralai motor
    mysql MySQLdb neo4j ollama openai opensearchpy oracledb paramiko pika psycopg psycopg2
    psycopg_pool pymongo pymysql pyodbc qdrant_client redis requests slack_sdk snowflake sqlalchemy
    sqlite3 starlette stripe supabase tavily twilio urllib3 valkey weaviate websockets
"""
_ENDING = r"\w*(Client|Connection|Cursor|Engine|Pool|PoolManager|Session|Transport|Driver|Channel)"
_CONTEXT = r"\w*Context(Wrapper)?"
# The other classes, by package.
_CLASSES = {
    # Connections and clients.
    "_socket": "socket",
    "asyncpg": "PoolConnectionProxy",
    "boto3": "ServiceResource",
    "chromadb": r"\w*Collection|\w*API",
    "django": "BaseDatabaseWrapper|ConnectionProxy|CursorWrapper|LazySettings|ModelState",
    "elasticsearch": r"\w*Elasticsearch",
    "ftplib": "FTP",
    "github": "Github",
    "imaplib": "IMAP4",
    "motor": r"\w*(Database|Collection)",
    "pinecone": "Pinecone|Index",
    "playwright": "Page|Browser|BrowserContext",
    "psycopg2": "connection|cursor",
    "pymongo": r"\w*(Database|Collection)",
    "redis": r"Redis\w*",
    "selenium": "WebDriver",
    "smtplib": "SMTP",
    "sqlalchemy": r"\w*sessionmaker|\w*scoped_session|InstanceState",
    "ssl": "SSLContext",
    # What a client logs in with.
    "aiohttp": "BaseConnector|AbstractCookieJar",
    "azure": r"\w*Credential",
    "botocore": r"\w*Credentials",
    "google": "Credentials|ReadonlyContext|InvocationContext",
    "http": "CookieJar",
    "httpx": "Auth",
    "httpx2": "Auth",
    "requests": "AuthBase",
    # Loggers.
    "logfire": "Logfire",
    "logging": "Logger|LoggerAdapter|Handler",
    "loguru": "Logger",
    "opentelemetry": "Tracer|Span|Meter",
    "rich": "Console|Progress",
    "structlog": r"\w*Logger\w*",
    # Locks and workers, which a client of the user's often holds.
    "_thread": "lock|RLock|_local",
    "asyncio": "AbstractEventLoop|Lock|Semaphore|Event|Condition|StreamReader|StreamWriter",
    "concurrent": "Executor",
    "threading": "Semaphore|Event|Condition",
    # What frameworks inject.
    "agent_framework": _CONTEXT,
    "agents": _CONTEXT,
    "agno": f"Agent|Team|{_CONTEXT}",
    "autogen_core": "CancellationToken",
    "fastmcp": _CONTEXT,
    "langchain": "ToolRuntime",
    "langchain_core": r"Base(Run|Callback)Manager|BaseCallbackHandler|VectorStore",
    "langgraph": "ToolRuntime|Runtime|BaseStore|BaseCheckpointSaver",
    "livekit": _CONTEXT,
    "llama_index": _CONTEXT,
    "mcp": _CONTEXT,
    "pydantic_ai": "RunContext|AbstractAgent|Model",
    "semantic_kernel": "Kernel",
    "strands": f"Agent|{_CONTEXT}",
    "workflows": _CONTEXT,
}


def _is_listed(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    # An SDK also describes its service's sessions and channels, in pydantic or protobuf classes.
    is_data = any(hasattr(kind, name) for name in ("model_fields", "DESCRIPTOR", "pb"))
    if package in _PACKAGES.split() and not is_data and re.fullmatch(_ENDING, kind.__name__):
        return True
    return package in _CLASSES and bool(re.fullmatch(_CLASSES[package], kind.__name__))


@lru_cache(maxsize=1024)
def is_connection(kind: type) -> bool:
    """Whether a class, or a base of it, is a known connection, client, logger or context."""
    return not issubclass(kind, dict) and any(map(_is_listed, kind.__mro__))


def is_settings(kind: type) -> bool:
    """Whether a class holds pydantic settings, which differ from one machine to the next."""
    return any(base.__name__ == "BaseSettings" for base in kind.__mro__)
