//! The bounds that the user set, and the pinned entries that count against them.

use foldhash::HashMap;

use super::reservation::{MAX_PINS, Reservation};

/// The policy never sees a pinned entry. It is only left with less room.
pub(super) struct Bounds {
    pub(super) max_weight: u64,
    pub(super) max_entries: u64,
    /// For spare room, if the weight is in bytes.
    pub(super) withheld: u64,
    pins: HashMap<Reservation, u64>,
    pinned_weight: u128,
    next_pin: u32,
}

impl Bounds {
    pub(super) fn new(max_weight: u64, max_entries: u64) -> Self {
        Self {
            max_weight,
            max_entries,
            withheld: 0,
            pins: HashMap::default(),
            pinned_weight: 0,
            next_pin: 0,
        }
    }

    pub(super) fn set_max_weight(&mut self, max: u64) {
        // The spare room will shrink with the table.
        if max < self.max_weight {
            let share = u128::from(self.withheld) * u128::from(max) / u128::from(self.max_weight);
            self.withheld = share as u64;
        }
        self.max_weight = max;
    }

    pub(super) fn pinned_weight(&self) -> u64 {
        self.pinned_weight.try_into().unwrap_or(u64::MAX)
    }

    pub(super) fn weight_left(&self) -> u64 {
        self.max_weight.saturating_sub(self.pinned_weight()).saturating_sub(self.withheld)
    }

    pub(super) fn entries_left(&self) -> u64 {
        self.max_entries.saturating_sub(self.pins.len() as u64)
    }

    /// `None` if no number is left.
    pub(super) fn pin(&mut self, weight: u64) -> Option<Reservation> {
        let mut numbers = (self.next_pin..MAX_PINS).chain(0..self.next_pin);
        let number =
            numbers.find(|number| !self.pins.contains_key(&Reservation::pinned(*number)))?;
        self.next_pin = number + 1;
        self.pins.insert(Reservation::pinned(number), weight);
        self.pinned_weight += u128::from(weight);
        Some(Reservation::pinned(number))
    }

    /// Gives the entry's weight.
    pub(super) fn unpin(&mut self, reservation: Reservation) -> u64 {
        let weight = self.pins.remove(&reservation).unwrap_or(0);
        self.pinned_weight -= u128::from(weight);
        if self.pins.len() * 8 < self.pins.capacity() {
            self.pins.shrink_to_fit();
        }
        weight
    }

    #[cfg(test)]
    pub(super) fn audit(&self) -> Vec<(Reservation, u64)> {
        assert_eq!(self.pinned_weight, self.pins.values().copied().map(u128::from).sum());
        self.pins.iter().map(|(reservation, weight)| (*reservation, *weight)).collect()
    }
}
