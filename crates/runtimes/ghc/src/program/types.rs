//! A type for each info table, and its name.

use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use tospace_heap::{Object, TypeId, Types};
use tospace_target::Memory;

use super::image::Image;
use crate::layout::info::{Info, Kind, closure_type};
use crate::layout::members::Members;

/// A byte array in a block that never moves. It has the info table of any other.
pub const PINNED: TypeId = TypeId(0);
const LONGEST_NAME: usize = 1000;

pub struct InfoTables {
    image: Arc<Image>,
    table: RwLock<Table>,
}

#[derive(Default)]
struct Table {
    ids: FxHashMap<Info, TypeId>,
    /// From type 1 on, each with its name once that is known.
    entries: Vec<(Info, Option<Arc<str>>)>,
}

impl InfoTables {
    pub fn new(image: Arc<Image>) -> Self {
        Self { image, table: RwLock::default() }
    }

    /// Gives a table its type. `None` for a constructor that has no name, which stray bytes seldom have.
    pub fn intern(&self, info: Info, memory: &dyn Memory) -> Option<Info> {
        if let Some(&type_id) = self.table.read().ids.get(&info) {
            return Some(Info { type_id, ..info });
        }
        let name = match info.kind {
            // `stg_dummy_ret` has none.
            Kind::Constructor if info.closure_type == closure_type::CONSTR_NOCAF => constructor_name(&info, memory),
            Kind::Constructor => Some(constructor_name(&info, memory)?),
            _ => None,
        };
        let Table { ids, entries } = &mut *self.table.write();
        let type_id = *ids.entry(info).or_insert_with(|| {
            entries.push((info, name));
            TypeId(entries.len() as u32)
        });
        Some(Info { type_id, ..info })
    }

    pub fn info(&self, type_id: TypeId) -> Info {
        let Some(index) = type_id.0.checked_sub(1) else {
            let address = self.image.at("stg_ARR_WORDS_info");
            return Info { address, kind: Kind::Bytes, closure_type: 0, layout: 0, srt: None, type_id };
        };
        Info { type_id, ..self.table.read().entries[index as usize].0 }
    }

    /// A heap profile has the same words, without the code of a thunk or function and with `_CLEAN` or `_DIRTY`.
    fn spell(&self, info: &Info) -> String {
        let code = || self.image.code_with_line(info.address);
        match info.kind {
            Kind::Thunk | Kind::StaticThunk => format!("THUNK {}", code()),
            Kind::Function | Kind::StaticFunction => format!("FUN {}", code()),
            Kind::Selector => "THUNK_SELECTOR".into(),
            Kind::Ap => "AP".into(),
            _ => {
                let name = self.image.code_name(info.address);
                let name = name.trim_start_matches('_').trim_start_matches("stg_");
                let name = name.trim_start_matches("CAF_").trim_start_matches("EAGER_");
                name.trim_end_matches("_CLEAN").trim_end_matches("_DIRTY").into()
            }
        }
    }
}

/// `Module.Name`, without the package.
fn constructor_name(info: &Info, memory: &dyn Memory) -> Option<Arc<str>> {
    let text = memory.c_string(info.description(memory)?, LONGEST_NAME).ok()?;
    let is_name = !text.is_empty() && !text.contains(|it: char| it.is_control() || it == char::REPLACEMENT_CHARACTER);
    is_name.then(|| text.split_once(':').map_or(&*text, |(_, name)| name).into())
}

impl Types for InfoTables {
    fn name(&self, type_id: TypeId) -> Arc<str> {
        let Some(index) = (type_id.0 as usize).checked_sub(1) else { return "ARR_WORDS (pinned)".into() };
        let (info, name) = self.table.read().entries[index].clone();
        name.unwrap_or_else(|| {
            let name = Arc::<str>::from(self.spell(&info));
            self.table.write().entries[index].1 = Some(name.clone());
            name
        })
    }

    fn field_at(&self, object: &Object, offset: u64) -> Option<String> {
        let members = Members::of(self.info(object.type_id));
        Some(members.get(members.index_at(offset)?)?.name)
    }

    fn implicit_name(&self, _object: &Object) -> &'static str {
        "<key of a weak pointer>"
    }
}
