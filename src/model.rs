//! The rules that need nothing but values. No I/O.

pub mod demand;
pub mod digest;
pub mod disks;
pub mod fair_share;
pub mod files;
pub mod finish;
pub mod frames;
pub mod gitops;
pub mod identity;
pub mod isolation;
pub mod lints;
pub mod live;
pub mod marker;
pub mod needs;
pub mod object_size;
pub mod privileges;
pub mod properties;
pub mod ranges;
pub mod reasons;
pub mod run;
pub mod text;
pub mod timing;
pub mod watch;
pub mod work_folder;
