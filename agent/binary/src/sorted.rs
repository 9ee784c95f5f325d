//! An index of address ranges. A large one lies in a nameless file, of which a lookup reads one page.

use crate::{Content, Pages, unpack::Scratch};
use bytemuck::Pod;
use std::{marker::PhantomData, sync::Arc};

/// A larger table goes to a file.
const MAX_IN_MEMORY: usize = 32 << 10;

/// Rows in the order of their address, which is their first eight bytes. Their size divides a page's.
pub struct SortedTable<T> {
    content: Arc<Content>,
    /// The address of each page's first row.
    firsts: Box<[u64]>,
    row: PhantomData<T>,
}

/// For the lookups of one job.
pub struct Rows<'a, T>(&'a SortedTable<T>, Pages);

fn address_of(row: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(&row[..size_of::<u64>()])
}

impl<T: Pod> SortedTable<T> {
    pub(crate) fn new(scratch: &Scratch, mut rows: Vec<T>) -> Option<Self> {
        const { assert!((Pages::PAGE as usize).is_multiple_of(size_of::<T>())) };
        rows.sort_by_key(|row| address_of(bytemuck::bytes_of(row)));
        let bytes: &[u8] = bytemuck::cast_slice(&rows);
        let content =
            if bytes.len() <= MAX_IN_MEMORY { Content::of_bytes(bytes.into()) } else { scratch.store(bytes)? };
        let firsts = bytes.chunks(Pages::PAGE as usize).map(address_of).collect();
        Some(Self { content: content.into(), firsts, row: PhantomData })
    }

    /// About how many bytes of memory it holds. An open file counts as the largest table that needs none.
    pub fn weight(&self) -> usize {
        (self.content.size() as usize).min(MAX_IN_MEMORY) + size_of_val(&*self.firsts) + size_of::<Content>()
    }

    pub fn rows(&self) -> Rows<'_, T> {
        Rows(self, Pages::new(self.content.clone(), 0..u64::MAX))
    }
}

impl<T: Pod> Rows<'_, T> {
    /// Those at or below `address`, the nearest first, each with its index.
    pub fn back_from(&self, address: u64) -> impl Iterator<Item = (usize, T)> {
        let (Self(table, pages), width) = (self, size_of::<T>());
        let numbers = (0..table.firsts.partition_point(|&first| first <= address)).rev();
        numbers.map_while(|number| Some((number, pages.page(number as u64 * Pages::PAGE)?))).flat_map(
            move |(number, page)| {
                let (mut below, mut above) = (0, page.len() / width);
                while below < above {
                    let middle = below.midpoint(above);
                    if address_of(&page[middle * width..]) <= address { below = middle + 1 } else { above = middle }
                }
                let first = number * Pages::PAGE as usize / width;
                (0..below)
                    .rev()
                    .map(move |nth| (first + nth, bytemuck::pod_read_unaligned(&page[nth * width..][..width])))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_lookup_gives_the_rows_below_an_address(addresses in prop::collection::vec(0..3000u64, 0..2500), wanted in 0..3100u64) {
            let mut rows: Vec<[u64; 2]> = addresses.into_iter().zip(0..).map(Into::into).collect();
            let table = SortedTable::new(&Scratch::new(vec![std::env::temp_dir()]), rows.clone()).unwrap();
            rows.sort_unstable();
            let expected: Vec<_> = rows.into_iter().enumerate().rev().filter(|(_, row)| row[0] <= wanted).collect();
            prop_assert_eq!(Vec::from_iter(table.rows().back_from(wanted)), expected);
        }
    }
}
