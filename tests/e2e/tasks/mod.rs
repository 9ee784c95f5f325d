//! Waiting goroutines and async tasks, and where memory goes.

mod asyncio;
mod go;
mod growth;
mod hostile;
mod java;
mod servers;
