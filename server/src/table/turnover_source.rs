//! Why a table's rows are changed, and whether the table itself or its primary decides which rows
//! come and go.

use std::collections::VecDeque;

use gradmill_common::table::Retention;

use crate::work::Turnover;

/// Who decides the turnovers of the changes that are about to be made.
pub(super) enum TurnoverSource<'a> {
    /// This table is the primary. It decides each turnover, and adds it to this list.
    Own(Vec<Turnover>),
    /// This table is a backup, and takes the turnovers that the primary has sent. The primary sends
    /// none if every id simply gets a row.
    Primary(&'a mut VecDeque<Turnover>),
}

/// Why rows are written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    Push,
    /// A call of `set_rows`, whose ids need no admission, and which does not count as a round.
    Set,
}

impl TurnoverSource<'_> {
    /// How many new rows were left out for lack of memory.
    pub(super) fn refused(&self) -> u64 {
        let Self::Own(decided) = self else { return 0 };
        decided.iter().map(|turnover| turnover.refused).sum()
    }

    /// The turnovers that a backup must have before it repeats the changes. It needs none if the
    /// table keeps every row and none was refused.
    pub(super) fn for_backup(self, retention: &Retention) -> Vec<Turnover> {
        let is_needed = self.refused() > 0 || *retention != Retention::default();
        match self {
            Self::Own(decided) if is_needed => decided,
            _ => Vec::new(),
        }
    }
}
