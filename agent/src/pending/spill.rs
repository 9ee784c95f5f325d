//! Moves a held window's data into a file without a name. That ends with the process, so its format is no promise.

use flate2::{Compression, read::DeflateDecoder, write::DeflateEncoder};
use sojourn_model::{Frame, Labels, Stack, Usage, Value, Window};
use std::io::{self, Read, Seek, Write};
use std::{collections::BTreeMap, fs::File, path::Path};

/// Each profile's frames and stacks, and the totals.
type Content = (Vec<(Vec<Frame>, Vec<(Stack, Value)>)>, BTreeMap<Labels, Usage>);

pub struct Spilled {
    file: File,
    pub bytes: u64,
}

impl Spilled {
    /// Empties `window`, unless it fails.
    pub fn take_from(window: &mut Window, folder: &Path) -> io::Result<Self> {
        let profiles = window.profiles.iter().map(|it| (Vec::from_iter(it.frames()), Vec::from_iter(it.stacks())));
        let plain = postcard::to_stdvec(&(Vec::from_iter(profiles), &window.usage)).map_err(io::Error::other)?;
        let mut encoder = DeflateEncoder::new(tempfile::tempfile_in(folder)?, Compression::fast());
        encoder.write_all(&plain)?;
        let mut file = encoder.finish()?;
        let bytes = file.stream_position()?;
        *window = window.emptied();
        Ok(Self { file, bytes })
    }

    /// `window` is the one that it was taken from.
    pub fn put_into(mut self, window: &mut Window) -> io::Result<()> {
        let mut plain = Vec::new();
        self.file.rewind()?;
        DeflateDecoder::new(self.file).read_to_end(&mut plain)?;
        let (profiles, usage): Content = postcard::from_bytes(&plain).map_err(io::Error::other)?;
        for (profile, (frames, stacks)) in window.profiles.iter_mut().zip(profiles) {
            frames.into_iter().for_each(|frame| _ = profile.intern(frame));
            stacks.into_iter().for_each(|(stack, value)| profile.add(stack.labels, stack.frames, value));
        }
        window.usage = usage;
        Ok(())
    }
}
