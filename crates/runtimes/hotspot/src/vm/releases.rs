//! Everything that differs between JDKs and that a JVM does not say of itself.

/// Exported names as the code spells them, beside a spelling of an earlier JDK.
pub const RENAMED: &[(&str, &str)] = &[
    ("CodeBlob::_caller_must_gc_arguments", "RuntimeStub::_caller_must_gc_arguments"),
    ("CollectedHeap::_is_stw_gc_active", "CollectedHeap::_is_gc_active"),
    ("CompressedKlassPointers::_base", "CompressedKlassPointers::_narrow_klass._base"),
    ("CompressedKlassPointers::_shift", "CompressedKlassPointers::_narrow_klass._shift"),
    ("CompressedOops::_base", "CompressedOops::_narrow_oop._base"),
    ("CompressedOops::_shift", "CompressedOops::_narrow_oop._shift"),
    ("ConstMethod::_flags._flags", "ConstMethod::_flags"),
    ("ContiguousSpace::_bottom", "Space::_bottom"),
    ("ContiguousSpace::_end", "Space::_end"),
    ("G1HeapRegion::_bottom", "HeapRegion::_bottom"),
    ("G1HeapRegion::_end", "HeapRegion::_end"),
    ("G1HeapRegion::_top", "HeapRegion::_top"),
    ("G1HeapRegion::_type", "HeapRegion::_type"),
    ("G1HeapRegionManager::_regions", "HeapRegionManager::_regions"),
    ("G1HeapRegionType::ContinuesHumongousTag", "HeapRegionType::ContinuesHumongousTag"),
    ("G1HeapRegionType::EdenTag", "HeapRegionType::EdenTag"),
    ("G1HeapRegionType::FreeTag", "HeapRegionType::FreeTag"),
    ("G1HeapRegionType::StartsHumongousTag", "HeapRegionType::StartsHumongousTag"),
    ("G1HeapRegionType::SurvTag", "HeapRegionType::SurvTag"),
    ("JavaThread::_active_handles", "Thread::_active_handles"),
    ("MetaspaceObj::_aot_metaspace_base", "MetaspaceObj::_shared_metaspace_base"),
    ("MetaspaceObj::_aot_metaspace_top", "MetaspaceObj::_shared_metaspace_top"),
    ("SerialHeap::_old_gen", "GenCollectedHeap::_old_gen"),
    ("SerialHeap::_young_gen", "GenCollectedHeap::_young_gen"),
    ("TenuredGeneration::_bts", "CardGeneration::_bts"),
    ("Thread::_osthread", "JavaThread::_osthread"),
    ("nmethod::_method", "CompiledMethod::_method"),
];

/// Before this JDK, nothing tells the padding in a heap from real objects.
pub const FIRST_WITH_FILLER_CLASSES: u32 = 19;

/// Where a full collection records new addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sliding {
    /// The mark word holds the address.
    Pointer,
    /// The mark word holds a distance from the start of the heap, in words.
    Distance,
    /// Nowhere: they follow from the mark bitmaps and a summary of each region.
    Summary,
}

/// How Parallel finds an object start in its old generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartArray {
    /// Part of the generation; a card's entry gives the last start in the card.
    LastInCard,
    /// Apart from the generation, and in the form of Serial's block offset table.
    BlockOffsets,
}

/// The form of G1's block offset table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetTable {
    /// Two words before its pointer to the table, a region has the address at which its entries end.
    Lagging,
    Whole,
    /// Its entries are indexed from address zero, and not from the start of the heap.
    Biased,
}

/// How G1 keeps the cards that point into a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CardSets {
    /// Each region has three tables, from sparse to coarse.
    Tables,
    /// Each region has a hash table of containers.
    OfRegion,
    /// Regions that are collected together share that table.
    OfGroup,
}

/// Functions are given as the start of a mangled name, since parameters change within a release.
#[derive(Debug)]
pub struct Release {
    pub major: u32,
    /// The first JDK whose structures are more like this one's than like those of the release before.
    pub first_alike: u32,
    /// The mark-word bit of an object whose copy failed; without one, it forwards to its own address.
    pub self_forwarded: u64,
    /// For Serial and G1.
    pub sliding: Sliding,
    pub parallel_sliding: Sliding,
    pub start_array: StartArray,
    /// What is added to each byte of a variable-length number.
    pub stream_bias: u8,

    pub serial_full: &'static str,
    /// Runs when a full collection of Serial has given every object its new address.
    pub serial_forwarded: &'static str,

    /// Runs only when a young pause of G1 considers old regions too.
    pub g1_mixed: &'static str,
    /// The functions that choose those regions, each of which must call it.
    pub g1_choosers: &'static [&'static str],
    pub gc_active_end: &'static str,
    /// From a region's type to the address below which only the mark bitmap tells objects from garbage.
    pub g1_parsable: u64,
    /// Where G1's marker points to its finished bitmap and to the one being marked, if it has two.
    pub g1_bitmaps: Option<[u64; 2]>,
    /// The region type of shared objects that are never marked and never die.
    pub g1_closed_archive: Option<u32>,
    /// From a region's top to its pointer to the block offset table.
    pub g1_offset_table: (u64, OffsetTable),
    pub g1_card_sets: CardSets,
}

const JDK_17: Release = Release {
    major: 17,
    first_alike: 0,
    self_forwarded: 0,
    sliding: Sliding::Pointer,
    parallel_sliding: Sliding::Summary,
    start_array: StartArray::LastInCard,
    stream_bias: 0,
    serial_full: "_ZN12GenMarkSweep19invoke_at_safepointE",
    serial_forwarded: "_ZN12GenMarkSweep17mark_sweep_phase3E",
    g1_mixed: "_ZN8G1Policy36calculate_old_collection_set_regionsE",
    g1_choosers: &["_ZN15G1CollectionSet17finalize_old_partE"],
    gc_active_end: "_ZN14IsGCActiveMarkD1E",
    g1_parsable: 36,
    g1_bitmaps: Some([144, 152]),
    g1_closed_archive: Some(41),
    g1_offset_table: (32, OffsetTable::Lagging),
    g1_card_sets: CardSets::Tables,
};

const JDK_21: Release = Release {
    major: 21,
    first_alike: 20,
    stream_bias: 1,
    g1_mixed: "_ZN8G1Policy30select_candidates_from_markingE",
    gc_active_end: "_ZN17IsSTWGCActiveMarkD1E",
    g1_parsable: 44,
    g1_bitmaps: None,
    g1_closed_archive: None,
    g1_offset_table: (8, OffsetTable::Whole),
    g1_card_sets: CardSets::OfRegion,
    ..JDK_17
};

const JDK_25: Release = Release {
    major: 25,
    first_alike: 23,
    self_forwarded: 4,
    sliding: Sliding::Distance,
    parallel_sliding: Sliding::Distance,
    start_array: StartArray::BlockOffsets,
    serial_full: "_ZN12SerialFullGC19invoke_at_safepointE",
    serial_forwarded: "_ZN13WeakProcessor7oops_doE",
    g1_mixed: "_ZN24G1CSetCandidateGroupList6appendE",
    g1_choosers: &[
        "_ZN15G1CollectionSet30select_candidates_from_markingE",
        "_ZN15G1CollectionSet31select_candidates_from_retainedE",
    ],
    g1_parsable: 36,
    g1_offset_table: (8, OffsetTable::Biased),
    g1_card_sets: CardSets::OfGroup,
    ..JDK_21
};

/// Oldest first. Any other JDK is checked against its heap before it is read, and is not followed.
const RELEASES: &[Release] = &[JDK_17, JDK_21, JDK_25];

/// Functions as the code spells them, beside the spelling of an earlier update of the same JDK.
pub const RENAMED_FUNCTIONS: &[(&str, &str)] = &[
    ("_ZN17IsSTWGCActiveMarkD1E", "_ZN14IsGCActiveMarkD1E"),
    ("_ZN20VM_G1PauseConcurrent4doitE", "_ZN15VM_G1Concurrent4doitE"),
];

impl Release {
    /// The release whose structures a JDK's are most like.
    pub fn nearest(major: u32) -> &'static Self {
        RELEASES.iter().rfind(|release| release.first_alike <= major).unwrap_or(&RELEASES[0])
    }

    /// The known releases, for a message.
    pub fn known() -> String {
        let majors = Vec::from_iter(RELEASES.iter().map(|release| release.major.to_string()));
        format!("tospace knows JDK {}", majors.join(", "))
    }
}

/// Where the VM thread is in a collection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GcStage {
    /// It is in none.
    Idle,
    /// It is about to change the heap, or has just made its last change. Nothing tells which.
    Edge,
    Copying,
    /// G1 frees the regions that it has evacuated.
    Freeing,
    Marking,
    Compacting,
    /// G1's remark or cleanup pause.
    Sweeping,
}

/// The innermost frame that matches an entry decides, by the first entry that it matches.
pub const GC_STAGES: &[(&str, GcStage)] = &[
    ("_ZN16DefNewGeneration7collectE", GcStage::Copying),
    ("_ZN10PSScavenge16invoke_no_policyE", GcStage::Copying),
    ("_ZN10PSScavenge6invokeE", GcStage::Copying),
    ("_ZN15G1CollectedHeap31evacuate_initial_collection_setE", GcStage::Copying),
    ("_ZN15G1CollectedHeap32evacuate_optional_collection_setE", GcStage::Copying),
    ("_ZN15G1CollectedHeap29process_discovered_referencesE", GcStage::Copying),
    ("_ZN15G1CollectedHeap28post_evacuate_collection_setE", GcStage::Freeing),
    ("_ZN16G1YoungCollector31evacuate_initial_collection_setE", GcStage::Copying),
    ("_ZN16G1YoungCollector32evacuate_optional_collection_setE", GcStage::Copying),
    ("_ZN16G1YoungCollector29process_discovered_referencesE", GcStage::Copying),
    ("_ZN16G1YoungCollector28post_evacuate_collection_setE", GcStage::Freeing),
    ("_ZN12GenMarkSweep17mark_sweep_phase1E", GcStage::Marking),
    ("_ZN12SerialFullGC11phase1_markE", GcStage::Marking),
    ("_ZN17PSParallelCompact13marking_phaseE", GcStage::Marking),
    ("_ZN15G1FullCollector24phase1_mark_live_objectsE", GcStage::Marking),
    ("_ZN12GenMarkSweep19invoke_at_safepointE", GcStage::Compacting),
    ("_ZN12SerialFullGC19invoke_at_safepointE", GcStage::Compacting),
    ("_ZN17PSParallelCompact16invoke_no_policyE", GcStage::Compacting),
    ("_ZN15G1CollectedHeap18do_full_collectionE", GcStage::Compacting),
    ("_ZN20VM_G1PauseConcurrent4doitE", GcStage::Sweeping),
    ("_ZN15VM_G1Concurrent4doitE", GcStage::Sweeping),
    ("_ZN15G1CollectedHeap39do_collection_pause_at_safepoint_helperE", GcStage::Edge),
    ("_ZN8VMThread", GcStage::Idle),
];
