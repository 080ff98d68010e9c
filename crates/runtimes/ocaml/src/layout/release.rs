//! Which OCaml a program was built with, and where that one keeps things.

use tospace_symbols::Module;

/// A series whose runtime's data is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Series {
    V4_13,
    V4_14,
    V5_3,
}

/// Byte offsets in a domain's state, from `caml/domain_state.tbl`. `young_limit` is first in every series.
#[derive(Debug)]
pub struct Layout {
    pub young_ptr: u64,
    pub young_start: u64,
    pub young_end: u64,
    pub ref_table: u64,
    pub gc_regs: u64,
    pub local_roots: u64,
    pub requested_minor_gc: u64,
    /// A float in OCaml 4.
    pub minor_words: u64,
}

const LAYOUT_4: Layout = Layout {
    young_ptr: 8,
    young_start: 48,
    young_end: 56,
    ref_table: 104,
    gc_regs: 224,
    local_roots: 288,
    requested_minor_gc: 280,
    minor_words: 296,
};
const LAYOUT_5: Layout = Layout {
    young_ptr: 8,
    young_start: 16,
    young_end: 24,
    ref_table: 96,
    gc_regs: 88,
    local_roots: 160,
    requested_minor_gc: 248,
    minor_words: 384,
};

/// Offsets that only OCaml 4 has.
pub mod v4 {
    pub const YOUNG_TRIGGER: u64 = 72;
    pub const IN_MINOR_COLLECTION: u64 = 88;
    pub const CUSTOM_TABLE: u64 = 120;
    pub const BOTTOM_OF_STACK: u64 = 208;
    pub const MINOR_COLLECTIONS: u64 = 320;
    pub const MAJOR_COLLECTIONS: u64 = 328;
    pub const HEAP_WORDS: u64 = 336;
    pub const COMPACTIONS: u64 = 352;
    /// The bytes of the state that hold all these.
    pub const STATE_BYTES: usize = 360;

    /// Values of `caml_gc_phase`.
    pub const PHASE_CLEAN: u32 = 1;
    pub const PHASE_SWEEP: u32 = 2;
    pub const PHASE_IDLE: u32 = 3;
}

/// Offsets that only OCaml 5 has.
pub mod v5 {
    pub const CURRENT_STACK: u64 = 40;
    pub const C_STACK: u64 = 64;
    pub const EPHE_INFO: u64 = 168;
    pub const FINAL_INFO: u64 = 176;
    pub const SHARED_HEAP: u64 = 280;
    pub const ID: u64 = 288;
    pub const UNIQUE_ID: u64 = 296;
    /// The bytes of the state that hold all these.
    pub const STATE_BYTES: usize = 392;

    /// In `caml_minor_tables`.
    pub const CUSTOM_TABLE: u64 = 112;

    /// In `caml_global_heap_state`.
    pub const MARKED: u64 = 0;
    pub const UNMARKED: u64 = 8;
    pub const GARBAGE: u64 = 16;

    /// In `stw_request`.
    pub const REQUEST_CALLBACK: u64 = 24;
    pub const REQUEST_DATA: u64 = 32;
    pub const REQUEST_DOMAINS: u64 = 56;
    /// In the data of a request to finish the major cycle.
    pub const FORCE_COMPACTION: u64 = 8;

    /// Structures that are private to the runtime, and the sizes that they have when laid out as is assumed here.
    pub const SIZES: [(&str, u64); 3] = [("pool_freelist", 632), ("stw_request", 88), ("current_frame_descrs", 72)];
}

impl Series {
    pub fn of(version: &str) -> Option<Self> {
        let series = [("4.13", Self::V4_13), ("4.14", Self::V4_14), ("5.3", Self::V5_3)];
        let named = |name| version.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        series.into_iter().find(|(name, _)| named(*name)).map(|(_, series)| series)
    }

    pub fn is_multicore(self) -> bool {
        self == Self::V5_3
    }

    pub fn layout(self) -> &'static Layout {
        if self.is_multicore() { &LAYOUT_5 } else { &LAYOUT_4 }
    }
}

/// The version of the OCaml in an executable: in full if `Sys.ocaml_version` is linked in, and else its series.
pub fn version(module: &Module) -> String {
    /// Newest first: each symbol came into the runtime with that series.
    const NEWCOMERS: [(&str, &str); 7] = [
        ("caml_atomic_load_field", "5.4 or later"),
        ("caml_do_pending_actions_res", "5.3"),
        ("caml_compactions_count", "5.2"),
        ("caml_ml_domain_cpu_relax", "5.0 or 5.1"),
        ("caml_ephe_list_pure", "4.14"),
        ("caml_init_policy", "4.13"),
        ("caml_shrink_mark_stack", "4.12"),
    ];
    stated_version(module).unwrap_or_else(|| {
        let newest = NEWCOMERS.iter().find(|(symbol, _)| module.symbol(symbol).is_some());
        newest.map_or("4.11 or earlier", |(_, series)| series).to_owned()
    })
}

/// The one string among the constants of `Sys` that starts like a version.
fn stated_version(module: &Module) -> Option<String> {
    let bound = |side| ["__", ".", "$"].iter().find_map(|it| module.symbol(&format!("camlStdlib__Sys{it}data_{side}")));
    let (data, begin, end) = (module.section(".data")?, bound("begin")?.address, bound("end")?.address);
    let constants = data.data.get((begin - data.address) as usize..(end - data.address) as usize)?;
    let mut places = (0..constants.len()).step_by(8).map(|place| &constants[place..]);
    let text = places.find(|text| matches!(text, [b'0'..=b'9', b'.', b'0'..=b'9', b'.' | b'0'..=b'9', ..]))?;
    Some(text.iter().take_while(|byte| byte.is_ascii_graphic()).map(|&byte| char::from(byte)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_is_told_from_its_neighbours() {
        assert_eq!(Series::of("4.14.2"), Some(Series::V4_14));
        assert_eq!(Series::of("5.3"), Some(Series::V5_3));
        assert_eq!(Series::of("5.3.0+flambda"), Some(Series::V5_3));
        for other in ["5.30.0", "5.4 or later", "4.12.1", "4.1"] {
            assert_eq!(Series::of(other), None, "{other}");
        }
    }
}
