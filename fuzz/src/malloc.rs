//! The census, and the search for the block around an address.

use std::sync::Arc;

use tospace_job::Job;
use tospace_native::{Accounts, malloc_blocks_around};
use tospace_symbols::Modules;

use crate::Outcome;
use crate::overlay::Questions;

pub fn questions(modules: Arc<Modules>) -> Questions {
    let accounts = Accounts::new(modules.clone());
    let map = accounts.snapshot(None, Some(true), &Job::default()).unwrap().map.unwrap();
    let samples: Vec<_> = map.iter().map(|region| region.start + 3000).collect();
    Box::new(move |_| {
        let blocks = malloc_blocks_around(&modules, &samples, &Job::default()).unwrap();
        assert!(blocks.iter().zip(&samples).all(|(block, at)| block.as_ref().is_none_or(|block| block.contains(at))));
        let snapshot = accounts.snapshot(None, Some(true), &Job::default()).unwrap();
        assert!(snapshot.map.unwrap().is_sorted_by(|one, next| one.end <= next.start));
        assert!(snapshot.categories.iter().all(|it| (0..=it.reserved).contains(&it.committed)));
        Outcome::of(snapshot.malloc.in_use.map(|_| snapshot.notes.is_empty()).ok_or(()))
    })
}
