"""What a customer gets of a model's folder. Nothing leaves unless it is known to belong there."""

from srdw_fast.release.shipping.deciding import Shipment, held_back, networks_in, shipment, whole_copy

__all__ = ["Shipment", "held_back", "networks_in", "shipment", "whole_copy"]
